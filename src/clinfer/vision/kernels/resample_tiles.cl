// For CPUs: a work-item makes a tile of BAND rows and up to TILE columns of the model's input, four pixels to
// a vector. Each source row under the tile is converted and shrunk once, and added to the rows that tap it.
// The converted stretch (up to SPAN pixels) and the tile together fit a core's first cache.

#define EACH_FOUR_TIMES(values) (values).s0000111122223333
#define WIDEN(values) convert_float16(convert_int16(values))  // drops any fraction

#if STEP == 1
#define LUMA_OF_FOUR(start) EACH_FOUR_TIMES(vload4(0, start))
#else
#define LUMA_OF_FOUR(start) vload8(0, start).s0000222244446666
#endif
#if CHROMA_STEP == 1
#define CHROMA_OF_FOUR(start) vload4(0, start).s0000000011111111
#elif CHROMA_STEP == 2
#define CHROMA_OF_FOUR(start) vload4(0, start).s0000000022222222
#else
#define CHROMA_OF_FOUR(start) vload8(0, start).s0000000044444444
#endif

// Reads up to sixteen bytes from pixel x on, which must be even.
inline float16 load_four(Row row, int x, float16 colour) {
#ifdef CHROMA_STEP
    int at = (x >> 1) * CHROMA_STEP;
    float16 luma = max(WIDEN(LUMA_OF_FOUR(row.first + x * STEP)), colour.s8);
    float16 u = WIDEN(CHROMA_OF_FOUR(row.u + at)), v = WIDEN(CHROMA_OF_FOUR(row.v + at));
    float16 for_u = colour.s0123012301230123, for_v = colour.s4567456745674567;
    float16 offset = 0.5f - colour.s8 * colour.s9 - 128.0f * (for_u + for_v);
    return WIDEN(min(max(luma * colour.s9 + (u * for_u + (v * for_v + offset)), 0.0f), 255.0f));
#else
    return WIDEN(vload16(0, row.first + x * STEP).FOUR_PIXELS);
#endif
}

inline void store_four(global TARGET *target, int2 size, int x, int y, float16 pixels, float4 gain, float4 bias) {
#if defined(TARGET_IS_float) && CHANNELS == 3 && !INTERLEAVED
    if (x + 4 <= size.x) {
        global float *start = target + y * size.x + x;
        vstore4((BLUE_FIRST ? pixels.s26ae : pixels.s048c) * gain.x + bias.x, 0, start);
        vstore4(pixels.s159d * gain.y + bias.y, 0, start + size.x * size.y);
        vstore4((BLUE_FIRST ? pixels.s048c : pixels.s26ae) * gain.z + bias.z, 0, start + 2 * size.x * size.y);
        return;
    }
#endif
    float apart[16];
    vstore16(pixels, 0, apart);
    for (int pixel = 0; pixel < min(4, size.x - x); pixel++)
        store_pixel(target, size, x + pixel, y, in_model_order(vload4(pixel, apart)) * gain + bias);
}

// `shape` holds the tile's columns, a multiple of four, and the frame's width.
kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(float16)))
void resample_tiles(RESAMPLE_PARAMETERS, int2 shape) {
    int tiles_across = (size.x + shape.x - 1) / shape.x;
    int left = get_global_id(0) % tiles_across * shape.x, top = get_global_id(0) / tiles_across * BAND;
    int fours = (min(shape.x, size.x - left) + 3) / 4, rows = min(BAND, size.y - top);
    Row frame = {first_plane + offsets.x, u_plane + offsets.y, v_plane + offsets.z};
    float stretch[SPAN * 4] __attribute__((aligned(64)));
    float16 line[TILE / 4], sums[BAND][TILE / 4];

    int from_x = INT_MAX, to_x = 0, from_y = INT_MAX, to_y = 0;
    for (int x = left; x < left + 4 * fours; x++) {
        from_x = min(from_x, column_starts[x] & ~1);
        to_x = max(to_x, column_starts[x] + taps.x);
    }
    for (int row = 0; row < rows; row++) {
        from_y = min(from_y, row_starts[top + row]);
        to_y = max(to_y, row_starts[top + row] + taps.y);
        for (int four = 0; four < fours; four++) sums[row][four] = 0.0f;
    }

    for (int source_y = from_y; source_y < to_y; source_y++) {
        float weights[BAND];
        bool is_tapped = false;
        for (int row = 0; row < rows; row++) {
            int tap = source_y - row_starts[top + row];
            weights[row] = tap >= 0 && tap < taps.y ? row_weights[tap * pitch.y + top + row] : 0.0f;
            is_tapped |= weights[row] != 0.0f;
        }
        if (!is_tapped) continue;

        Row source = row_of(frame, strides, stored_rows[source_y]);
        int x = from_x, vectors_end = min(to_x - 3, shape.y - 15 / STEP);
        for (; x < vectors_end; x += 4) vstore16(load_four(source, x, colour), 0, stretch + 4 * (x - from_x));
        for (; x < to_x; x++) vstore4(load_pixel(source, x, colour), x - from_x, stretch);

        for (int four = 0; four < fours; four++) {
            global const int *starts = column_starts + left + 4 * four;
            const float *one = stretch + 4 * (starts[0] - from_x), *two = stretch + 4 * (starts[1] - from_x);
            const float *three = stretch + 4 * (starts[2] - from_x), *last = stretch + 4 * (starts[3] - from_x);
            float16 sum = 0.0f;
            for (int tap = 0; tap < taps.x; tap++)
                sum += EACH_FOUR_TIMES(vload4(four, column_weights + tap * pitch.x + left)) *
                       (float16)(vload4(tap, one), vload4(tap, two), vload4(tap, three), vload4(tap, last));
            if (passes == ROWS_FIRST_IN_BYTES) sum = WIDEN(min(max(sum, 0.0f), 255.0f) + 0.5f);
            line[four] = sum;
        }
        for (int row = 0; row < rows; row++)
            if (weights[row] != 0.0f)
                for (int four = 0; four < fours; four++) sums[row][four] += weights[row] * line[four];
    }

    for (int row = 0; row < rows; row++) {
        bool is_padding = top + row < content.y || top + row >= content.w;
        for (int four = 0; four < fours; four++) {
            int16 columns = left + 4 * four + EACH_FOUR_TIMES((int4)(0, 1, 2, 3));
            int16 shows_frame = columns >= content.x & columns < (is_padding ? 0 : content.z);
            float16 pixels = select((float16)(padding), min(max(sums[row][four], 0.0f), 255.0f), shows_frame);
            store_four(target, size, left + 4 * four, top + row, pixels, gain, bias);
        }
    }
}
