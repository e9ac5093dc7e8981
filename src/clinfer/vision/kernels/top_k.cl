// One work-group finds the k best classes, each as the best of those that rank below the last.
// It writes (class, score) pairs, with class -1 where there are no more. If a score is broken, all are NaN.

#define SOFTMAX 1
#define SIGMOID 2

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void top_k(global const SCORE *scores, global const uchar *wanted, global float2 *result, int classes, int k,
           int activation) {
    local Ranked shared[GROUP];
    local float partial[GROUP];
    int item = get_local_id(0);

    Ranked highest = {-INFINITY, NONE};
    for (int at = item; at < classes; at += GROUP) {
        float score = load_score(scores, at);
        highest.score = is_broken(score) ? INFINITY : fmax(highest.score, score);
    }
    highest = best_of_group(highest, shared);

    float total = 0.0f;
    for (int at = item; at < classes; at += GROUP) total += exp(load_score(scores, at) - highest.score);
    partial[item] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    total = 0.0f;
    for (int other = 0; other < GROUP; other++) total += partial[other];

    Ranked last = {INFINITY, -1};
    for (int rank = 0; rank < k; rank++) {
        Ranked best = {-INFINITY, NONE};
        for (int at = item; at < classes; at += GROUP) {
            Ranked candidate = {load_score(scores, at), at};
            if (wanted[at] && beats(last, candidate) && beats(candidate, best)) best = candidate;
        }
        last = best_of_group(best, shared);
        float score = last.score;
        if (activation == SOFTMAX) score = exp(score - highest.score) / total;
        if (activation == SIGMOID) score = 1.0f / (1.0f + exp(-score));
        if (isinf(highest.score)) score = NAN;
        if (item == 0) result[rank] = (float2)(last.index == NONE ? -1.0f : last.index, score);
    }
}
