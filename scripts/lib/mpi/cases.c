/* MPI programs for what other people's suites miss. Usage: cases NAME [FOLDER]
 * A rank that must not be inside MPI waits for a file in FOLDER, so no case depends on timing. */
#define _GNU_SOURCE
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define COUNT(array) (int) (sizeof array / sizeof *array)
#define CHECK(condition) ((condition) ? (void) 0 : fail(#condition, __LINE__))

/* Each side of the eager limit, of a frame of tcp, and of the length from which sm copies once. */
static const int lengths[] = {0, 1, 8, 257, 4000, 16200, 16500, 65536, 131000, 140000, 262143, 262144, 3000001};
static int rank, size;
static const char *folder;

static void fail(const char *what, int line) {
  fprintf(stderr, "rank %d: line %d: %s does not hold\n", rank, line, what);
  MPI_Abort(WORLD, 3);
}

static void fill(unsigned char *bytes, int len, int seed) {
  for (int i = 0; i < len; i++) bytes[i] = seed + i + (i >> 8) * 7 + (i >> 16);
}

static unsigned char *pattern(int len, int seed) {
  unsigned char *bytes = malloc(len + 1);
  fill(bytes, len, seed);
  return bytes;
}

static void check(const unsigned char *bytes, int len, int seed) {
  unsigned char *expected = pattern(len, seed);
  CHECK(!memcmp(bytes, expected, len));
  free(expected);
}

static void receive(int from, int tag, int len, int seed, MPI_Comm comm) {
  unsigned char *bytes = calloc(len + 1, 1);
  MPI_Recv(bytes, len, MPI_BYTE, from, tag, comm, MPI_STATUS_IGNORE);
  check(bytes, len, seed);
  free(bytes);
}

static void exchange(int to, int from, int tag, int len, MPI_Comm comm) {
  MPI_Request request;
  unsigned char *bytes = pattern(len, rank + tag);
  MPI_Isend(bytes, len, MPI_BYTE, to, tag, comm, &request);
  receive(from, tag, len, from + tag, comm);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  free(bytes);
}

/* One rank computes, with no call into MPI, until another has reached the same step. */
static void meet(int computes) {
  static int step;
  char path[4096];
  snprintf(path, sizeof path, "%s/step-%d", folder, step++);
  if (!computes) fclose(fopen(path, "w"));
  for (int naps = 0; access(path, F_OK); naps++) CHECK(naps < 30000 && !usleep(1000));
}

/* Rank 0 never names another rank, so Open MPI never adds those of other hosts. */
static void any_source(void) {
  unsigned char *bytes = pattern(100, 1);
  if (rank > 0) MPI_Send(bytes, 100, MPI_BYTE, 0, 0, WORLD);
  else for (int i = 1; i < size; i++) receive(MPI_ANY_SOURCE, 0, 100, 1, WORLD);
}

static void send_then_compute(void) {
  for (int i = 0; i < COUNT(lengths); i++) {
    if (rank == 0) MPI_Send(pattern(lengths[i], i), lengths[i], MPI_BYTE, 1, 0, WORLD);
    else receive(0, 0, lengths[i], i, WORLD);
    meet(rank == 0);
  }
  /* More than any ring, credit or socket holds, for a receiver that starts late. */
  unsigned char *bytes = pattern(1000, 0);
  if (rank == 1) usleep(200000);
  for (int i = 0; i < 8000; i++) {
    if (rank == 0) MPI_Send(bytes, 1000, MPI_BYTE, 1, 0, WORLD);
    else receive(0, 0, 1000, 0, WORLD), usleep(i % 100 ? 0 : 1000);
  }
  meet(rank == 0);
}

/* On one host: the very first send needs no receiver, and a long one needs nothing of its sender. */
static void overlap(void) {
  if (rank == 0) MPI_Send(pattern(100, 0), 100, MPI_BYTE, 1, 0, WORLD);
  meet(rank == 1);
  if (rank == 1) receive(0, 0, 100, 0, WORLD);
  MPI_Request request = MPI_REQUEST_NULL;
  if (rank == 0) MPI_Isend(pattern(1 << 20, 1), 1 << 20, MPI_BYTE, 1, 0, WORLD, &request);
  else receive(0, 0, 1 << 20, 1, WORLD);
  meet(rank == 0);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
}

/* The launcher does not see the death, since the process that it started is a shell. */
static void killed(void) {
  exchange(!rank, !rank, 0, 8, WORLD);
  MPI_Barrier(WORLD);
  if (rank == 1) raise(SIGKILL);
  receive(1, 0, 8, 0, WORLD);
}

static void all_pairs(void) {
  for (int step = 1; step < size; step++)
    for (int i = step % 3; i < COUNT(lengths) - (size > 4); i += size > 4 ? 3 : 1)
      exchange((rank + step) % size, (rank + size - step) % size, i, lengths[i], WORLD);
  int sum;
  MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD);
  CHECK(sum == size * (size - 1) / 2);
}

/* More sends in flight than the node takes, in both directions, and from memory that is read-only. */
static void flood(void) {
  enum { SENDS = 3000, LEN = 300000 };
  static MPI_Request requests[2 * SENDS];
  unsigned char *out = mmap(0, LEN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *in[SENDS];
  fill(out, LEN, 5);
  mprotect(out, LEN, PROT_READ);
  for (int i = 0; i < SENDS; i++) {
    int len = i % 100 ? i % 2 ? 900 : 20000 : LEN;
    MPI_Isend(out, len, MPI_BYTE, !rank, 0, WORLD, requests + i);
  }
  for (int i = 0; i < SENDS; i++) {
    int len = i % 100 ? i % 2 ? 900 : 20000 : LEN;
    MPI_Irecv(in[i] = calloc(len, 1), len, MPI_BYTE, !rank, 0, WORLD, requests + SENDS + i);
  }
  MPI_Waitall(2 * SENDS, requests, MPI_STATUSES_IGNORE);
  for (int i = 0; i < SENDS; i++) CHECK(!memcmp(in[i], out, i % 100 ? i % 2 ? 900 : 20000 : LEN));
}

/* Every other byte, packed by the sender, by the receiver and by both; also from a rank to itself. */
static void strided(void) {
  for (int i = 1; i < COUNT(lengths); i++) {
    int len = lengths[i];
    MPI_Datatype sparse;
    MPI_Type_vector(len, 1, 2, MPI_BYTE, &sparse);
    MPI_Type_commit(&sparse);
    for (int way = 0; way < 8; way++) {
      unsigned char *out = pattern(2 * len, i), *in = calloc(2, len);
      int from = 1 + (way & 1), into = 1 + (way >> 1 & 1), peer = way & 4 ? rank : !rank;
      MPI_Sendrecv(out, from == 2 ? 1 : len, from == 2 ? sparse : MPI_BYTE, peer, 0, in, into == 2 ? 1 : len,
                   into == 2 ? sparse : MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE);
      for (int at = 0; at < len; at++) CHECK(in[at * into] == out[at * from]);
      free(out), free(in);
    }
    MPI_Type_free(&sparse);
  }
}

static void *thread(void *number) {
  for (int i = 0; i < 300; i++)
    exchange(!rank, !rank, (intptr_t) number, lengths[(i + (intptr_t) number) % (COUNT(lengths) - 1)], WORLD);
  return NULL;
}

static void threads(void) {
  pthread_t all[4];
  for (intptr_t i = 0; i < COUNT(all); i++) pthread_create(all + i, NULL, thread, (void *) i);
  for (int i = 0; i < COUNT(all); i++) pthread_join(all[i], NULL);
}

/* A counter under contention, then a long put and get, in each kind of window. */
static void windows(void) {
  enum { LEN = 1 << 20, ADDS = 50 };
  for (int allocates = 0; allocates < 2; allocates++) {
    MPI_Win window;
    int64_t *base = malloc(8 + LEN), one = 1, old;
    if (allocates) MPI_Win_allocate(8 + LEN, 1, MPI_INFO_NULL, WORLD, &base, &window);
    else MPI_Win_create(base, 8 + LEN, 1, MPI_INFO_NULL, WORLD, &window);
    *base = 0;
    MPI_Barrier(WORLD);
    MPI_Win_lock_all(0, window);
    for (int i = 0; i < ADDS; i++) {
      MPI_Fetch_and_op(&one, &old, MPI_INT64_T, 0, 0, MPI_SUM, window);
      MPI_Win_flush(0, window);
    }
    unsigned char *back = calloc(LEN, 1);
    MPI_Put(pattern(LEN, rank), LEN, MPI_BYTE, (rank + 1) % size, 8, LEN, MPI_BYTE, window);
    MPI_Win_flush_all(window);
    MPI_Barrier(WORLD);
    MPI_Get(back, LEN, MPI_BYTE, (rank + 1) % size, 8, LEN, MPI_BYTE, window);
    MPI_Compare_and_swap(&one, &one, &old, MPI_INT64_T, 0, 0, window);
    MPI_Win_unlock_all(window);
    CHECK(old == ADDS * size);
    check(back, LEN, rank);
    check((unsigned char *) (base + 1), LEN, (rank + size - 1) % size);
    MPI_Win_free(&window);
  }
}

/* One buffer many times. Then other pages at its address, which a stale registration would miss. */
static void reuse(void) {
  enum { LEN = 300 << 10 };
  unsigned char *bytes = NULL;
  for (int i = 0; i < 60; i++) {
    if (i % 30 == 0) {
      if (bytes) munmap(bytes, LEN);
      bytes = mmap(bytes, LEN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (i ? MAP_FIXED : 0), -1, 0);
    }
    if (rank == i % 2) fill(bytes, LEN - i, i), MPI_Send(bytes, LEN - i, MPI_BYTE, !rank, 0, WORLD);
    else MPI_Recv(bytes, LEN - i, MPI_BYTE, !rank, 0, WORLD, MPI_STATUS_IGNORE), check(bytes, LEN - i, i);
  }
}

/* Far more puts in one epoch than the node takes, each of one word. */
static void many_puts(void) {
  enum { PUTS = 200000 };
  MPI_Win window;
  int *own = calloc(PUTS, sizeof *own), *values = calloc(PUTS, sizeof *values);
  MPI_Win_create(own, PUTS * sizeof *own, sizeof *own, MPI_INFO_NULL, WORLD, &window);
  MPI_Win_fence(0, window);
  for (int i = 0; i < PUTS; i++) values[i] = i + 1, MPI_Put(values + i, 1, MPI_INT, !rank, i, 1, MPI_INT, window);
  MPI_Win_fence(0, window);
  CHECK(!memcmp(own, values, PUTS * sizeof *own));
  MPI_Win_free(&window);
}

#if OMPI_MAJOR_VERSION >= 5
/* The module closes and opens again, with no barrier. ob1 writes past the end of a message here. */
static int sessions(void) {
  for (int round = 0; round < 3; round++) {
    MPI_Session session;
    MPI_Group group;
    MPI_Comm comms[20];
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Group_rank(group, &rank);
    MPI_Comm_create_from_group(group, "cases", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, comms);
    for (int i = 1; i < COUNT(comms); i++) MPI_Comm_dup(*comms, comms + i);
    for (int i = 0; i < COUNT(comms); i++) exchange(!rank, !rank, i, lengths[i % COUNT(lengths)], comms[i]);
    for (int i = 0; i < COUNT(comms); i++) MPI_Comm_disconnect(comms + i);
    MPI_Group_free(&group);
    MPI_Session_finalize(&session);
  }
  return printf("rank %d passed\n", rank), 0;
}
#endif

int main(int argc, char **argv) {
#if OMPI_MAJOR_VERSION >= 5
  if (argc > 1 && !strcmp(argv[1], "sessions")) return sessions();
#endif
#define CASE(name) {#name, name}
  static const struct { const char *name; void (*run)(void); } cases[] = {
      CASE(any_source), CASE(send_then_compute), CASE(overlap), CASE(killed),  CASE(all_pairs),
      CASE(flood),      CASE(strided),           CASE(threads), CASE(windows), CASE(reuse),
      CASE(many_puts)};
  for (int i = 0; argc > 1 && i < COUNT(cases); i++) {
    if (strcmp(argv[1], cases[i].name)) continue;
    int wanted = cases[i].run == threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, given;
    MPI_Init_thread(&argc, &argv, wanted, &given);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    CHECK(given >= wanted);
    folder = argv[2];
    cases[i].run();
    printf("rank %d passed\n", rank);
    return MPI_Finalize();
  }
  return fputs("usage: cases NAME [FOLDER]\n", stderr), 2;
}
