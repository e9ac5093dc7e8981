// A detector's raw output to its final boxes, in two launches. The layout comes as definitions:
//   FIRST_CLASS  where class scores start among a candidate's values
//   OBJECTNESS   the value before them scales them all (YOLOv5)
//   SOFTMAX      they are logits, with one more for "no object" (DETR); SIGMOID: independent logits
//   DECIDED      a score and a class follow the box, in place of a score for each class
//   CORNERS      a box is two corners, not a centre and a size

// A work-item scores one candidate. `strides` leads from candidate to candidate and from value to value,
// first in `scores` and then in `boxes`. `unit` is the model's pixels in one unit of a box.
// A candidate with a broken score, or one that passes with a broken box, scores infinity, and so comes out first.
kernel void score_candidates(global const SCORE *scores, global const SCORE *boxes, global const uchar *wanted,
                             global float2 *verdicts, global float4 *corners, int4 strides, int candidates,
                             int classes, float threshold, float2 unit) {
    int candidate = get_global_id(0);
    if (candidate >= candidates) return;
    int start = candidate * strides.x + FIRST_CLASS * strides.y, label = 0, broken = 0;
    float best = -INFINITY;
#ifdef DECIDED
    best = load_score(scores, start);
    float last = load_score(scores, start + strides.y);
    label = convert_int_sat(last);
    broken = is_broken(best) | is_broken(last);
#ifndef CORNERS
    // An older RT-DETR with two classes has six values too. Its last is a score, and so no whole number.
    if (last != rint(last)) {
        label = last > best;
        best = fmax(best, last);
    }
#endif
#else
    for (int at = 0; at < classes; at++) {
        float score = load_score(scores, start + at * strides.y);
        broken |= is_broken(score);
        label = score > best ? at : label;
        best = score > best ? score : best;
    }
#endif
#if defined(OBJECTNESS)
    best *= load_score(scores, start - strides.y);
#elif defined(SOFTMAX)
    float total = 0.0f;
    for (int at = 0; at <= classes; at++) total += exp(load_score(scores, start + at * strides.y) - best);
    best = 1.0f / total;
    broken |= is_broken(load_score(scores, start + classes * strides.y));
#elif defined(SIGMOID)
    best = 1.0f / (1.0f + exp(-best));
#endif

    broken |= is_broken(best);
    // `wanted` ends with the answer for all classes past it.
    bool passes = best > threshold && label >= 0 && wanted[min(label, classes)];
    if (passes || broken) {
        int at = candidate * strides.z;
        float2 first = (float2)(load_score(boxes, at), load_score(boxes, at + strides.w)) * unit;
        float2 second = (float2)(load_score(boxes, at + 2 * strides.w), load_score(boxes, at + 3 * strides.w)) * unit;
#ifdef CORNERS
        float4 box = (float4)(first, second);
#else
        float4 box = (float4)(first - 0.5f * second, first + 0.5f * second);
#endif
        broken |= !all(isfinite(box));
        corners[candidate] = box;
    }
    verdicts[candidate] = broken ? (float2)(INFINITY, 0.0f) : (float2)(best, passes ? label : -1);
}

inline bool overlaps(float4 one, float4 other, float limit) {
    float2 shared = max(min(one.zw, other.zw) - max(one.xy, other.xy), 0.0f);
    float2 first = one.zw - one.xy, second = other.zw - other.xy;
    float common = shared.x * shared.y;
    return common > limit * (first.x * first.y + second.x * second.y - common);
}

// Greedy non-maximum suppression by one work-group, with no sort and no cap on candidates. Each work-item keeps
// its own shrinking list in `alive`. A round takes the best of all; one pass over the lists then drops what it
// suppresses and finds the next best. The result is a count, then six floats a box, in the frame's pixels.
kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void suppress(global const float2 *verdicts, global const float4 *corners, global int *alive, global float *result,
              int candidates, int most, float limit, int across_classes, float4 to_frame, float2 frame_size) {
    local Ranked shared[GROUP];
    int item = get_local_id(0), end = item, kept = 0;
    Ranked mine = {-INFINITY, NONE};
    for (int candidate = item; candidate < candidates; candidate += GROUP) {
        Ranked ranked = {verdicts[candidate].x, candidate};
        if (verdicts[candidate].y < 0.0f) continue;
        alive[end] = candidate;
        end += GROUP;
        if (beats(ranked, mine)) mine = ranked;
    }

    for (; kept < most; kept++) {
        Ranked best = best_of_group(mine, shared);
        if (best.index == NONE) break;
        if (isinf(best.score)) most = 1;
        float4 box = corners[best.index];
        float label = verdicts[best.index].y;
        if (item == 0) {
            vstore4(clamp(box * to_frame.xyxy + to_frame.zwzw, (float4)(0.0f), frame_size.xyxy), 0, result + 1 + 6 * kept);
            vstore2((float2)(best.score, label), 0, result + 5 + 6 * kept);
        }
        int old_end = end;
        end = item;
        mine.score = -INFINITY;
        mine.index = NONE;
        for (int place = item; place < old_end; place += GROUP) {
            int candidate = alive[place];
            float2 verdict = verdicts[candidate];
            bool competes = limit < 1.0f && (across_classes || verdict.y == label);
            if (candidate == best.index || (competes && overlaps(box, corners[candidate], limit))) continue;
            alive[end] = candidate;
            end += GROUP;
            Ranked ranked = {verdict.x, candidate};
            if (beats(ranked, mine)) mine = ranked;
        }
    }
    if (item == 0) result[0] = kept;
}
