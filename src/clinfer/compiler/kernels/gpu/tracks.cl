// To a member, its track of {{ threads }} work-items is the whole work-group.
// These are asked anew each time, or the compiler would keep what every member derives from them in registers.
uint item_in_track() {
    uint item;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(item));
    return item % {{ threads }};
}
// After a shuffle the compiler knows that a warp's lanes agree.
int own_track() {
    int track;
    asm volatile("shfl.sync.idx.b32 %0, %1, 0, 31, -1;" : "=r"(track) : "r"((uint)get_local_id(0) / {{ threads }}));
    return track;
}
void meet_in_track() {
    asm volatile("bar.sync %0, {{ threads }};" :: "r"((uint)get_local_id(0) / {{ threads }}) : "memory");
}
#define get_local_id(dimension) item_in_track()
#define barrier(fences) meet_in_track()
