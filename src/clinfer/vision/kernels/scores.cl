// What the postprocessing kernels share. SCORE is the element type of the model's output, and GROUP the size
// of a work-group that works on one list together: a power of two, and 1 on a CPU.

inline float load_score(global const SCORE *scores, int index) {
#ifdef SCORE_IS_half
    return vload_half(index, scores);
#else
    return scores[index];
#endif
}

// NaN, or an overflow. Minus infinity is how a model rules a class out.
inline int is_broken(float score) { return !(score < INFINITY); }

#define NONE INT_MAX

typedef struct {
    float score;
    int index;
} Ranked;

// Ties go to the lower index, so that results never depend on the size of the group. NaN never wins.
inline bool beats(Ranked one, Ranked other) {
    return one.score > other.score || (one.score == other.score && one.index < other.index);
}

inline Ranked best_of_group(Ranked mine, local Ranked *shared) {
#if GROUP > 1
    int item = get_local_id(0);
    shared[item] = mine;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int half_way = GROUP / 2; half_way > 0; half_way /= 2) {
        if (item < half_way && beats(shared[item + half_way], shared[item])) shared[item] = shared[item + half_way];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    mine = shared[0];
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
    return mine;
}
