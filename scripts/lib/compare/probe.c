/* Measures whether two CPUs share their last-level cache at this moment. Prints four times, in
 * nanoseconds for one cache line:
 *   own       a load of a line that this CPU left in its last-level cache
 *   other     a load of a line that the other CPU left in its last-level cache
 *   memory    a load of a line that is in no cache
 *   hand-off  half a round trip of a flag between the CPUs
 * `own` and `memory` are references that noise only lengthens, so each is its fastest sample.
 * The other two are medians. The cache topology that a guest is shown does not follow its
 * virtual CPUs, so it is not used.
 * Usage: probe CPU CPU */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* The stride is an odd number of lines, to use every cache set, and too long for a prefetcher. */
enum { LINE = 64, STRIDE = 65 * LINE, LINKS = 256, HUGE_PAGE = 2 << 20, SAMPLES = 9, TRIPS = 500 };
enum { OWN, OTHER, MEMORY, HAND_OFF, FIGURES };

static char *chain, *fillers[2];
static size_t filler_size;
static int order[LINKS];
static struct { _Alignas(4 * LINE) atomic_long count; } flags[2];

static double nanoseconds(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1e9 + t.tv_nsec;
}

static void pin(const char *cpu) {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(atoi(cpu), &set);
  if (sched_setaffinity(0, sizeof set, &set)) perror("probe: sched_setaffinity"), exit(1);
}

static char *allocate(size_t size) {
  size = (size + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
  char *at = aligned_alloc(HUGE_PAGE, size);
  if (!at) perror("probe: aligned_alloc"), exit(1);
  madvise(at, size, MADV_HUGEPAGE);
  return memset(at, 1, size);
}

/* Writes the chain, then pushes it out of this CPU's private caches by reading the filler. */
static void leave_in_last_level(int me) {
  for (int i = 0; i < LINKS; i++)
    *(char *volatile *)(chain + order[i] * STRIDE) = chain + order[(i + 1) % LINKS] * STRIDE;
  for (size_t at = 0; at < filler_size; at += LINE) (void)*(volatile char *)(fillers[me] + at);
}

static void flush_chain(void) {
  for (char *at = chain; at < chain + LINKS * STRIDE; at += STRIDE) {
#if defined __x86_64__
    __asm__ volatile("clflush (%0); mfence" : : "r"(at) : "memory");
#elif defined __aarch64__
    __asm__ volatile("dc civac, %0; dsb sy" : : "r"(at) : "memory");
#else
#error "no cache-line flush is known for this architecture"
#endif
  }
}

static double time_chain(void) {
  char *at = chain;
  double start = nanoseconds();
  for (int i = 0; i < LINKS; i++) at = *(char *volatile *)at;
  return (nanoseconds() - start) / LINKS;
}

static void post(int me, long count) { atomic_store_explicit(&flags[me].count, count, memory_order_release); }
static void await(int other, long count) {
  while (atomic_load_explicit(&flags[other].count, memory_order_acquire) != count) {}
}

static void *partner(void *cpu) {
  pin(cpu);
  for (long count = 1; count <= SAMPLES * (TRIPS + 1); count++) {
    await(0, count);
    if (count % (TRIPS + 1) == 1) leave_in_last_level(1);
    post(1, count);
  }
  return NULL;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
  if (argc != 3) return fputs("usage: probe CPU CPU\n", stderr), 2;
  long private_cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
  filler_size = 3 * (private_cache > 0 ? private_cache : 1 << 20);
  chain = allocate(LINKS * STRIDE);
  for (int me = 0; me < 2; me++) fillers[me] = allocate(filler_size);
  for (int i = 0; i < LINKS; i++) {
    int j = rand() % (i + 1);
    order[i] = order[j];
    order[j] = i;
  }
  pthread_t thread;
  if (pthread_create(&thread, NULL, partner, argv[2])) return fputs("probe: no thread\n", stderr), 1;
  pin(argv[1]);

  double samples[FIGURES][SAMPLES];
  long count = 0;
  for (int sample = 0; sample < SAMPLES; sample++) {
    /* The first pass takes the lines from the other CPU, and not all of those stay in the cache. */
    leave_in_last_level(0);
    leave_in_last_level(0);
    samples[OWN][sample] = time_chain();
    flush_chain();
    samples[MEMORY][sample] = time_chain();
    post(0, ++count), await(1, count);
    samples[OTHER][sample] = time_chain();
    double start = nanoseconds();
    for (int trip = 0; trip < TRIPS; trip++) post(0, ++count), await(1, count);
    samples[HAND_OFF][sample] = (nanoseconds() - start) / TRIPS / 2;
  }
  pthread_join(thread, NULL);
  for (int figure = 0; figure < FIGURES; figure++) {
    qsort(samples[figure], SAMPLES, sizeof(double), ascending);
    int chosen = figure == OWN || figure == MEMORY ? 0 : SAMPLES / 2;
    printf("%.1f%c", samples[figure][chosen], figure == HAND_OFF ? '\n' : ' ');
  }
}
