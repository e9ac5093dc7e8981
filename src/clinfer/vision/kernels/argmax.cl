// A work-item labels one pixel of `window` (left, top, width, height), the part of the output that shows the frame.
// `strides` leads to the next column, row and class. With one class, a pixel is 1 where its score passes `threshold`.
// A pixel with a broken score gets the highest LABEL, which is no class.

kernel void argmax(global const SCORE *scores, global LABEL *mask, int4 window, int4 strides, int classes,
                   float threshold) {
    int pixel = get_global_id(0);
    if (pixel >= window.z * window.w) return;
    int start = (window.x + pixel % window.z) * strides.x + (window.y + pixel / window.z) * strides.y, label = 0;
    float best = -INFINITY;
    int broken = 0;
    for (int at = 0; at < classes; at++) {
        float score = load_score(scores, start + at * strides.z);
        broken |= is_broken(score);
        label = score > best ? at : label;
        best = score > best ? score : best;
    }
    mask[pixel] = broken ? -1 : classes == 1 ? best > threshold : label;
}
