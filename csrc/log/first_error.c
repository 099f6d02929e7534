// A log callback in C. One in Python would swallow any Ctrl-C that arrived while llama.cpp ran.

#include <stdio.h>

#include "../pykls.h"
#include "../shared.h"

enum { GGML_LOG_LEVEL_ERROR = 4 };

static PYKLS_THREAD_LOCAL char first_error[512];

void pykls_log_record(int level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR && !first_error[0]) {
        snprintf(first_error, sizeof first_error, "%s", text);
    }
}

void pykls_log_clear(void) {
    first_error[0] = '\0';
}

const char *pykls_log_first_error(void) {
    return first_error;
}
