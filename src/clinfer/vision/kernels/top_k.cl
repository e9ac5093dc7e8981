// One work-group finds the k best classes, each as the best of those that rank below the last.
// It writes (class, score) pairs, with class -1 where there are no more.

#define AUTO 0
#define SOFTMAX 1
#define SIGMOID 2

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void top_k(global const SCORE *scores, global const uchar *wanted, global float2 *result, int classes, int k,
           int activation) {
    local Ranked shared[GROUP];
    local float partial[GROUP];
    int item = get_local_id(0);

    Ranked highest = {-INFINITY, NONE}, negated_lowest = {-INFINITY, NONE};
    for (int at = item; at < classes; at += GROUP) {
        highest.score = fmax(highest.score, load_score(scores, at));
        negated_lowest.score = fmax(negated_lowest.score, -load_score(scores, at));
    }
    highest = best_of_group(highest, shared);
    negated_lowest = best_of_group(negated_lowest, shared);

    float total = 0.0f;
    for (int at = item; at < classes; at += GROUP) {
        float score = load_score(scores, at);
        if (!isnan(score)) total += exp(score - highest.score);
    }
    partial[item] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    total = 0.0f;
    for (int other = 0; other < GROUP; other++) total += partial[other];
    bool are_probabilities = negated_lowest.score <= 0.0f && highest.score <= 1.0f;
    if (activation == AUTO && !are_probabilities) activation = classes == 1 ? SIGMOID : SOFTMAX;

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
        if (item == 0) result[rank] = (float2)(last.index == NONE ? -1.0f : last.index, score);
    }
}
