// A work-item turns one integer of a quantised output into the number that it stands for.

kernel void dequantise(global const SCORE *scores, global float *real, int count, float scale, float zero_point) {
    int at = get_global_id(0);
    if (at < count) real[at] = (load_score(scores, at) - zero_point) * scale;
}
