#define _POSIX_C_SOURCE 200809L

#include "schedule.h"

#include <stdlib.h>

#include "experts.h"

#ifdef _WIN32
#include <windows.h>
#define give_way SwitchToThread
#else
#include <sched.h>
#define give_way sched_yield
#endif

#ifdef _MSC_VER
typedef volatile LONG64 counter;
#define add_to(at, amount) InterlockedExchangeAdd64(at, amount)
#define value_of(at) ReadAcquire64(at)
#else
#include <stdatomic.h>
typedef _Atomic int64_t counter;
#define add_to(at, amount) atomic_fetch_add_explicit(at, amount, memory_order_acq_rel)
#define value_of(at) atomic_load_explicit(at, memory_order_acquire)
#endif

enum { SPINS = 20000, MIN_SHARED_WORK = 32768, TASKS_PER_THREAD = 8 };

// One step that threads share, or a run of steps that are too small to share. A thread claims
// items only when it can start on them, so one that the system has put to sleep holds up no other.
typedef struct {
    const pykls_step *steps;
    int64_t count, items, least_task;
    bool is_shared, needs_earlier;
    counter claimed, finished;
    char own_cache_line[PYKLS_CACHE_LINE];
} phase;

struct pykls_schedule {
    const pykls_exact_kernels *kernels;
    phase *phases;
    size_t phase_count, phase_room;
    uint8_t *scratch;
    size_t scratch_each, scratch_room;
    int threads;
    counter odd_threads;
};

pykls_schedule *pykls_schedule_new(const pykls_engine *engine) {
    pykls_schedule *schedule = calloc(1, sizeof *schedule);
    if (schedule) {
        schedule->kernels = engine->cpu_kernels;
    }
    return schedule;
}

void pykls_schedule_free(pykls_schedule *schedule) {
    if (schedule) {
        free(schedule->phases);
        free(schedule->scratch);
        free(schedule);
    }
}

static bool make_room(pykls_schedule *schedule, size_t phases, size_t scratch) {
    if (phases > schedule->phase_room) {
        free(schedule->phases);
        schedule->phases = calloc(phases, sizeof(phase));
        schedule->phase_room = schedule->phases ? phases : 0;
    }
    if (scratch > schedule->scratch_room) {
        free(schedule->scratch);
        schedule->scratch = malloc(scratch);
        schedule->scratch_room = schedule->scratch ? scratch : 0;
    }
    return phases <= schedule->phase_room && scratch <= schedule->scratch_room;
}

// Roughly, in elements.
static int64_t work_of(const pykls_step *step) {
    const int64_t length = step->src[0].ne[0];
    switch (step->op) {
    case PYKLS_MUL_MAT:
    case PYKLS_MUL_MAT_ID:
        return length * step->dst.ne[0] * pykls_nrows(&step->dst);
    case PYKLS_FLASH_ATTN_EXT:
        return length * step->src[3].ne[0] * pykls_nrows(&step->dst);
    default:
        return length * pykls_items(step);
    }
}

static int64_t divide_up(int64_t count, int64_t by) {
    return (count + by - 1) / by;
}

static int64_t least_task(const pykls_step *step, int threads) {
    const int64_t items = pykls_items(step), size = divide_up(items, TASKS_PER_THREAD * threads);
    if (step->op == PYKLS_MUL_MAT) { // a large batch is read once for each group of rows
        const int64_t group = pykls_group_rows(&step->src[0]) / PYKLS_PANEL;
        return pykls_nrows(&step->dst) <= PYKLS_SMALL_BATCH ? 1 : group < size ? group : size;
    }
    if (step->op != PYKLS_FLASH_ATTN_EXT) {
        return size;
    }
    // The queries of a task share their passes over the cache, so a few are not split further.
    const int64_t share = divide_up(items, threads);
    const int64_t passes = divide_up(share, PYKLS_MAX_QUERIES);
    return passes <= TASKS_PER_THREAD ? divide_up(share, passes) : size;
}

// Such as the gate's and the up projection. Both results are in use, so they lie apart.
static bool are_siblings(const pykls_step *first, const pykls_step *second) {
    return first->op == PYKLS_MUL_MAT && second->op == PYKLS_MUL_MAT &&
           first->src[1].data == second->src[1].data;
}

bool pykls_schedule_plan(pykls_schedule *schedule, const pykls_step *steps, size_t count,
                         int threads) {
    size_t each = 0;
    for (size_t i = 0; i < count; i++) {
        const size_t bytes = steps[i].op == PYKLS_MUL_MAT_ID
                                 ? pykls_experts_scratch_bytes(&steps[i])
                                 : pykls_scratch_bytes(&steps[i]);
        each = bytes > each ? bytes : each;
    }
    schedule->scratch_each = each + PYKLS_CACHE_LINE - each % PYKLS_CACHE_LINE;
    if (!make_room(schedule, count, schedule->scratch_each * (size_t)threads + PYKLS_CACHE_LINE)) {
        return false;
    }
    schedule->odd_threads = 0;
    schedule->threads = threads;
    schedule->phase_count = 0;
    phase *unshared = NULL;
    for (const pykls_step *step = steps; step < steps + count; step++) {
        const bool is_shared = threads > 1 && work_of(step) >= MIN_SHARED_WORK;
        if (unshared && !is_shared) {
            unshared->count++;
            continue;
        }
        phase *next = &schedule->phases[schedule->phase_count++];
        *next = (phase){.steps = step, .count = 1, .items = 1, .least_task = 1};
        next->needs_earlier =
            !is_shared || unshared || step == steps || !are_siblings(step - 1, step);
        if (is_shared) {
            next->is_shared = true;
            next->items = pykls_items(step);
            next->least_task = least_task(step, threads);
        }
        unshared = is_shared ? NULL : next;
    }
    return true;
}

static void run_items(const pykls_exact_kernels *kernels, const pykls_step *step, int64_t first,
                      int64_t end, uint8_t *scratch) {
    if (step->op == PYKLS_MUL_MAT_ID) {
        pykls_run_experts(kernels, step, first, end, scratch);
    } else {
        kernels->run(step, first, end, scratch);
    }
}

// Tasks shrink as a step nears its end, so threads read long runs of weights and finish together.
static void take_tasks(const pykls_schedule *schedule, phase *now, uint8_t *scratch) {
    int64_t done = 0;
    for (int64_t left; (left = now->items - value_of(&now->claimed)) > 0;) {
        const int64_t size =
            divide_up(left, 2 * schedule->threads * now->least_task) * now->least_task;
        const int64_t first = add_to(&now->claimed, size);
        const int64_t end = first + size < now->items ? first + size : now->items;
        for (const pykls_step *step = now->steps; first < end && step < now->steps + now->count;
             step++) {
            run_items(schedule->kernels, step, first, now->is_shared ? end : pykls_items(step),
                      scratch);
        }
        done += first < end ? end - first : 0;
    }
    if (done) {
        add_to(&now->finished, done);
    }
}

static void wait_for(phase *earlier) {
    for (int spins = 0; value_of(&earlier->finished) < earlier->items; spins += spins < SPINS) {
        if (spins == SPINS) {
            give_way();
        }
    }
}

void pykls_schedule_work(pykls_schedule *schedule, int thread) {
    uint8_t *scratch = schedule->scratch + schedule->scratch_each * (size_t)thread;
    scratch += PYKLS_CACHE_LINE - (uintptr_t)scratch % PYKLS_CACHE_LINE;
    add_to(&schedule->odd_threads, !pykls_floats_are_standard());
    phase *awaited = schedule->phases;
    for (size_t index = 0; index < schedule->phase_count; index++) {
        phase *now = &schedule->phases[index];
        while (now->needs_earlier && awaited < now) {
            wait_for(awaited++);
        }
        take_tasks(schedule, now, scratch);
    }
}

bool pykls_schedule_was_exact(pykls_schedule *schedule) {
    return value_of(&schedule->odd_threads) == 0;
}
