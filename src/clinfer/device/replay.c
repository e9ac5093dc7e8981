/* Enqueues a table of launches. Optional: without a C compiler the same loop runs in Python. */
#include <stddef.h>

typedef int enqueue_function(void *, void *, unsigned, const size_t *, const size_t *, const size_t *,
                             unsigned, const void *, void *);
struct launch { void *kernel; size_t global_size[2], local_size[2], first_item; };

int replay(enqueue_function *enqueue, void *queue, size_t *offset, const struct launch *launches, size_t count) {
    for (size_t number = 0; number < count; ++number) {
        const struct launch *next = launches + number;
        offset[0] = next->first_item;
        int status = enqueue(queue, next->kernel, 2, offset, next->global_size, next->local_size, 0, NULL, NULL);
        if (status) return status;
    }
    return 0;
}
