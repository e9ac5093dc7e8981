// Reading a frame's pixels and writing a model's. A pixel is a float4 of red, green, blue and a spare lane.
//
// The frame's format: STEP bytes lie between the first samples of neighbouring pixels. With CHROMA_STEP the
// samples are Y, U and V, in PLANES planes, and two neighbours share U and V. Y_BYTE, U_BYTE and V_BYTE, or else
// RED, GREEN and BLUE, tell where in its row a sample first comes.
// The model's input: TARGET is its element type, and it has CHANNELS planes, or is INTERLEAVED.

typedef struct {
    global const uchar *first, *u, *v;
} Row;

// `stored` is where the upload put this row of the first plane, and of the chroma planes.
inline Row row_of(Row frame, int4 strides, int2 stored) {
    Row row = {frame.first + stored.x * strides.x, frame.u + stored.y * strides.y, frame.v + stored.y * strides.z};
    return row;
}

// `colour` holds what a step of U adds to each channel, then of V, then luma's black level and gain.
inline float4 load_pixel(Row row, int x, float16 colour) {
#ifdef CHROMA_STEP
    float luma = max(row.first[x * STEP + Y_BYTE] - colour.s8, 0.0f) * colour.s9;
    int at = (x >> 1) * CHROMA_STEP;
    float u = row.u[at + U_BYTE] - 128.0f, v = row.v[at + V_BYTE] - 128.0f;
    return rint(clamp(luma + u * colour.s0123 + v * colour.s4567, 0.0f, 255.0f));
#else
    global const uchar *pixel = row.first + x * STEP;
    return (float4)(pixel[RED], pixel[GREEN], pixel[BLUE], 0.0f);
#endif
}

inline void store_value(global TARGET *target, int index, float value) {
#if defined(TARGET_IS_half)
    vstore_half(value, index, target);
#elif defined(TARGET_IS_uchar)
    target[index] = convert_uchar_sat_rte(value);
#elif defined(TARGET_IS_char)
    target[index] = convert_char_sat_rte(value);
#else
    target[index] = value;
#endif
}

inline float4 in_model_order(float4 pixel) {
#if CHANNELS == 1
    return (float4)(0.299f * pixel.x + 0.587f * pixel.y + 0.114f * pixel.z);
#elif BLUE_FIRST
    return pixel.zyxw;
#else
    return pixel;
#endif
}

inline void store_pixel(global TARGET *target, int2 size, int x, int y, float4 pixel) {
    int start = (y * size.x + x) * (INTERLEAVED ? CHANNELS : 1), step = INTERLEAVED ? 1 : size.x * size.y;
    store_value(target, start, pixel.x);
#if CHANNELS == 3
    store_value(target, start + step, pixel.y);
    store_value(target, start + 2 * step, pixel.z);
#endif
}

// `content` is the left, top, right and bottom of the part of the target that shows the frame.
inline bool is_content(int4 content, int x, int y) {
    return x >= content.x && y >= content.y && x < content.z && y < content.w;
}

// Pillow stores bytes between its two passes, which cuts off a cubic's overshoot. So their order shows.
enum Passes { EXACT, ROWS_FIRST_IN_BYTES, COLUMNS_FIRST_IN_BYTES };

// Both resampling kernels take these. A table gives, for each target column or row, the first source one that
// it reads, and then one weight for each tap, stored tap by tap with `pitch` between them. Source rows
// are numbered among those that any tap reads.
#define RESAMPLE_PARAMETERS                                                                             \
    global const uchar *first_plane, global const uchar *u_plane, global const uchar *v_plane,          \
    int4 offsets, int4 strides, float16 colour, global TARGET *restrict target,                         \
    global const int *column_starts, global const float *column_weights,                                \
    global const int *row_starts, global const float *row_weights, global const int2 *stored_rows,      \
    int2 taps, int2 pitch, int2 size, int4 content, int passes, float4 gain, float4 bias, float padding
