// Runs a stretch of this program's kernels in one launch, since each launch costs as much as a small layer.
//
// A row names a kernel's entry, and says into how many shares its work is cut. Each work-group takes its own part
// of the shares, so that a core keeps to the same part of an image, and then what the others have left. It waits
// only for shares that are being worked on. If that takes long it leaves, and their worker does the rest.
// An entry has its kernel's number and arguments. A buffer there is a parameter's number, or an address.
#define BUFFER(word) ((ulong)(word) < sizeof buffers / sizeof *buffers ? (__global void*)buffers[word] : (__global void*)(word))
__kernel __attribute__((vec_type_hint(float16))) __attribute__((reqd_work_group_size(1, 1, 1)))
void relay(__global const long* entries, __global const int* rows, volatile __global int* counters, PARAMETERS) {
    __global char* const buffers[] = {BUFFERS};
    const int worker = get_group_id(0), workers = get_num_groups(0);
    rows += get_global_offset(0);
    const int count = *rows++, pitch = (count + 32) & -16;

    for (int number = 0; number < count; ++number, rows += 3) {
        __global const long* const entry = entries + rows[0];
        const int shares = rows[1];
        int done = 0;
        for (int turn = 0, owner = worker; turn < workers; ++turn, owner = owner + 1 < workers ? owner + 1 : 0) {
            volatile __global int* const taken = counters + (owner + 1) * pitch + number;
            const int first = (shares * owner + workers - 1) / workers, end = (shares * (owner + 1) + workers - 1) / workers;
            for (int share; *taken < end - first && (share = first + atomic_inc(taken)) < end; ++done) {
                switch (entry[0]) {
                    CASES
                }
            }
        }
        if (done) atomic_add(counters + number, done);
        int looks = 1 << 26;
        while (counters[number] < shares && --looks) {}
        if (!looks) break;
        mem_fence(CLK_GLOBAL_MEM_FENCE);
    }

    if (atomic_inc(counters + count) == workers - 1)
        for (int word = 0; word < (workers + 1) * pitch; ++word) counters[word] = 0;
}
