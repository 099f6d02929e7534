// Shares a list of steps among any number of threads.

#ifndef PYKLS_SCHEDULE_H
#define PYKLS_SCHEDULE_H

#include "kernels.h"

typedef struct pykls_schedule pykls_schedule;

pykls_schedule *pykls_schedule_new(const pykls_engine *engine);
void pykls_schedule_free(pykls_schedule *schedule);
// The steps must stay until all threads have returned. False if memory is short.
bool pykls_schedule_plan(pykls_schedule *schedule, const pykls_step *steps, size_t count,
                         int threads);
// Every step is done once all threads that called this have returned. One is enough.
void pykls_schedule_work(pykls_schedule *schedule, int thread);
// Whether every thread had standard floats.
bool pykls_schedule_was_exact(pykls_schedule *schedule);

#endif
