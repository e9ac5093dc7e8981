/* Sends short messages on a thread of its own. Only one thread may call in. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define CAPACITY 64 /* each waiting socket holds a descriptor */
#define LONGEST 512
#define LOOKS_BEFORE_SLEEP 1000 /* waking it for each message would cost the caller as much as sending */

static struct { int socket; size_t length; char message[LONGEST]; } waiting[CAPACITY];
static size_t taken;
static atomic_size_t sent;
static sem_t ready;

static void *deliver(void *unused) {
    for (size_t next = 0;; atomic_store(&sent, ++next)) {
        for (int looks = 0; looks < LOOKS_BEFORE_SLEEP ? sem_trywait(&ready) : sem_wait(&ready); ++looks) sched_yield();
        int socket = waiting[next % CAPACITY].socket;
        size_t length = waiting[next % CAPACITY].length;
        if (send(socket, waiting[next % CAPACITY].message, length, MSG_DONTWAIT | MSG_NOSIGNAL) != (ssize_t)length)
            shutdown(socket, SHUT_RDWR); /* the client has long stopped reading */
        close(socket);
    }
    return unused;
}

/* Whether the thread runs. It blocks every signal, which must reach Python's own threads. */
int start(void) {
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failed = sem_init(&ready, 0, 0) || pthread_create(&thread, NULL, deliver, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return !failed;
}

/* A ticket, or 0 if the caller must send it itself. The socket may be closed at once. */
size_t send_soon(int socket, const char *message, size_t length) {
    int fits = length <= LONGEST && taken - atomic_load(&sent) < CAPACITY;
    int copy = fits ? fcntl(socket, F_DUPFD_CLOEXEC, 0) : -1;
    if (copy < 0) return 0;
    waiting[taken % CAPACITY].socket = copy;
    memcpy(waiting[taken % CAPACITY].message, message, length);
    waiting[taken % CAPACITY].length = length;
    sem_post(&ready);
    return ++taken;
}

/* The wait is short, since the thread never blocks on a socket. */
void await_sent(size_t ticket) {
    while (atomic_load(&sent) < ticket) sched_yield();
}
