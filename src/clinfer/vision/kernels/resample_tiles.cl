// For CPUs: a work-item makes a tile of the model's input, BAND rows high.
//
// Resampling along a row would gather. So LANES (8 or 16) source rows are transposed as bytes, which makes each row a
// lane: a pixel is then one vector a channel, and a tap one multiply-add by a scalar. The shrunken rows are
// transposed back into a ring of lines, and summed down. Pixels and rows that no tap reads are never converted.

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("unroll") for
#define CHUNK (4 * LANES)  // bytes of each row in one transposition
#define JOIN(one, other) one##other
#define JOINED(one, other) JOIN(one, other)
#define WIDE(name) JOINED(name, LANES)

typedef WIDE(float) Floats;
typedef WIDE(int) Ints;
typedef WIDE(uint) Words;
constant int COUNTING[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

typedef struct __attribute__((packed)) {
    Words words;
} Unaligned;

typedef struct {
    Floats red, green, blue;
} Pixels;

// The last two chunks read of a plane, as words of four bytes.
typedef struct {
    Words words[2 * LANES];
    global const uchar *rows[LANES];
    int end;
} Window;

INLINE void transpose(Words *square) {
    Words other[LANES];
#if LANES == 16
#define UNZIP(from, to)                                                     \
    UNROLLED (int pair = 0; pair < 8; pair++) {                             \
        to[pair] = (Words)(from[2 * pair].even, from[2 * pair + 1].even);   \
        to[pair + 8] = (Words)(from[2 * pair].odd, from[2 * pair + 1].odd); \
    }
    UNZIP(square, other) UNZIP(other, square) UNZIP(square, other) UNZIP(other, square)
#else
    // Shuffles across a vector's halves are dear before AVX-512, so the four quarters are done first.
#define UNZIP(from, to)                                                    \
    UNROLLED (int pair = 0; pair < 4; pair++) {                            \
        Words a = from[2 * pair], b = from[2 * pair + 1];                  \
        to[pair + pair / 2 * 2] = (Words)(a.s02, b.s02, a.s46, b.s46);     \
        to[pair + pair / 2 * 2 + 2] = (Words)(a.s13, b.s13, a.s57, b.s57); \
    }
    UNZIP(square, other) UNZIP(other, square)
    UNROLLED (int row = 0; row < 4; row++) {
        Words a = square[row], b = square[row + 4];
        square[row] = (Words)(a.lo, b.lo);
        square[row + 4] = (Words)(a.hi, b.hi);
    }
#endif
}

static __attribute__((noinline)) void read_chunk(Window *window, int at, int row_bytes) {
    Words square[LANES];
    if (at + CHUNK <= row_bytes) {
        UNROLLED (int row = 0; row < LANES; row++)
            square[row] = ((global const Unaligned *)(window->rows[row] + at))->words;
    } else {
        Words rest[LANES] = {0};
        for (int row = 0; row < LANES; row++)
            for (int byte = at; byte < row_bytes; byte++) ((uchar *)(rest + row))[byte - at] = window->rows[row][byte];
        UNROLLED (int row = 0; row < LANES; row++) square[row] = rest[row];
    }
    transpose(square);
    UNROLLED (int word = 0; word < LANES; word++) window->words[(at & CHUNK) / 4 + word] = square[word];
    window->end = at + CHUNK;
}

INLINE void reach(Window *window, int first, int count, int row_bytes) {
    while (__builtin_expect(window->end < first + count, 0))
        read_chunk(window, max(window->end, first & -CHUNK), row_bytes);
}

INLINE Floats byte_at(const Window *window, uint place) {
    return WIDE(convert_float)(WIDE(as_int)(window->words[place / 4 % (2 * LANES)] >> place % 4 * 8 & 255));
}

// Drops any fraction. Comparing integers is one instruction everywhere; min and max of floats are not.
INLINE Floats as_byte(Floats level) {
    Ints whole = WIDE(convert_int)(level);
    whole = whole < 0 ? 0 : whole;
    return WIDE(convert_float)(whole > 255 ? 255 : whole);
}

INLINE Floats within_bytes(Floats level) {
    level = level > 0.0f ? level : 0.0f;
    return level < 255.0f ? level : 255.0f;
}

// Four pixels are whole words, so each shift is a constant.
INLINE void convert_four(Window *windows, uint four, int2 row_bytes, float16 colour, Pixels *pixels) {
    reach(windows, four * 4 * STEP, 4 * STEP, row_bytes.x);
#ifdef CHROMA_STEP
    UNROLLED (int plane = 1; plane < PLANES; plane++)
        reach(windows + plane, four * 2 * CHROMA_STEP, 2 * CHROMA_STEP, row_bytes.y);
    float4 offset = 0.5f - colour.s8 * colour.s9 - 128.0f * (colour.s0123 + colour.s4567);
    UNROLLED (uint pair = 0; pair < 2; pair++) {
        uint at = (2 * four + pair) * CHROMA_STEP;
        Floats u = byte_at(windows + (PLANES > 1), at + U_BYTE), v = byte_at(windows + PLANES - 1, at + V_BYTE);
        Pixels tint = {v * colour.s4 + offset.x, u * colour.s1 + (v * colour.s5 + offset.y), u * colour.s2 + offset.z};
        UNROLLED (uint pixel = 2 * pair; pixel < 2 * pair + 2; pixel++) {
            Floats luma = byte_at(windows, (4 * four + pixel) * STEP + Y_BYTE);
            luma = luma > colour.s8 ? luma : colour.s8;
            pixels[pixel].red = as_byte(luma * colour.s9 + tint.red);
            pixels[pixel].green = as_byte(luma * colour.s9 + tint.green);
            pixels[pixel].blue = as_byte(luma * colour.s9 + tint.blue);
        }
    }
#else
    UNROLLED (uint pixel = 0; pixel < 4; pixel++) {
        uint start = (4 * four + pixel) * STEP;
        pixels[pixel].red = byte_at(windows, start + RED);
        pixels[pixel].green = byte_at(windows, start + GREEN);
        pixels[pixel].blue = byte_at(windows, start + BLUE);
    }
#endif
}

INLINE Pixels weighed(Pixels sum, float weight, const Pixels *next) {
    Pixels result = {sum.red + weight * next->red, sum.green + weight * next->green, sum.blue + weight * next->blue};
    return result;
}

// From a vector for each column of a block to one for each line.
static __attribute__((noinline)) void lay_down(const Floats *columns, Floats *lines, int pitch) {
    Words square[LANES];
    UNROLLED (int column = 0; column < LANES; column++) square[column] = WIDE(as_uint)(columns[3 * column]);
    transpose(square);
    UNROLLED (int line = 0; line < LANES; line++) lines[line * pitch] = WIDE(as_float)(square[line]);
}

INLINE void store_block(global TARGET *target, int2 size, int x, int y, Pixels pixels, float4 gain, float4 bias) {
#if CHANNELS == 1
    Floats values[] = {0.299f * pixels.red + 0.587f * pixels.green + 0.114f * pixels.blue};
#else
    Floats values[] = {BLUE_FIRST ? pixels.blue : pixels.red, pixels.green, BLUE_FIRST ? pixels.red : pixels.blue};
#endif
    int start = (y * size.x + x) * (INTERLEAVED ? CHANNELS : 1), count = min(LANES, size.x - x);
    UNROLLED (int channel = 0; channel < CHANNELS; channel++) {
        Floats value = channel == 0   ? values[channel] * gain.x + bias.x
                        : channel == 1 ? values[channel] * gain.y + bias.y
                                       : values[channel] * gain.z + bias.z;
        global TARGET *first = target + start + channel * (INTERLEAVED ? 1 : size.x * size.y);
#if defined(TARGET_IS_float) && !INTERLEAVED
        if (count == LANES) {
            ((global Unaligned *)first)->words = WIDE(as_uint)(value);
            continue;
        }
#elif defined(TARGET_IS_half) && !INTERLEAVED
        if (count == LANES) {
            WIDE(vstore_half)(value, 0, first);
            continue;
        }
#endif
        float apart[LANES];
        WIDE(vstore)(value, 0, apart);
        for (int lane = 0; lane < count; lane++) store_value(first, lane * (INTERLEAVED ? CHANNELS : 1), apart[lane]);
    }
}

// `tile` holds the tile's width in blocks of LANES, then one less than the lengths of the rings of pixels and lines.
kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(Floats)))
void resample_tiles(RESAMPLE_PARAMETERS, int4 tile, int2 row_bytes) {
    int tiles_across = (size.x + LANES * tile.x - 1) / (LANES * tile.x);
    int left = get_global_id(0) % tiles_across * LANES * tile.x, top = get_global_id(0) / tiles_across * BAND;
    int blocks = min(tile.x, (size.x - left + LANES - 1) / LANES), rows_end = 0, first_row = row_starts[top];
    Row frame = {first_plane + offsets.x, u_plane + offsets.y, v_plane + offsets.z};
    Window windows[PLANES];
    Pixels pixels[RING], lines[LINES], shrunk[LANES];
    const Pixels nothing = {0.0f, 0.0f, 0.0f};

    for (int y = top; y < min(top + BAND, size.y); y++) {
        bool is_bar = y < content.y || y >= content.w;
        int start = row_starts[y] - first_row;
        for (; !is_bar && rows_end < start + taps.y; rows_end += LANES) {
            for (int lane = 0; lane < LANES; lane++) {
                Row row = row_of(frame, strides, stored_rows[first_row + rows_end + lane]);
                UNROLLED (int plane = 0; plane < PLANES; plane++) {
                    windows[plane].rows[lane] = plane == 0 ? row.first : plane == 1 ? row.u : row.v;
                    windows[plane].end = 0;
                }
            }
            for (uint block = 0, four = 0; block < blocks; block++) {
                for (int column = 0; column < LANES; column++) {
                    uint x = left + LANES * block + column, from = column_starts[x], to = from + taps.x;
                    for (four = max(four, from / 4); 4 * four < to; four++)
                        convert_four(windows, four, row_bytes, colour, pixels + (4 * four & tile.y));
                    Pixels sum = nothing;
                    global const float *weight = column_weights + x;
                    for (size_t at = from; at < to; at++, weight += pitch.x)
                        sum = weighed(sum, *weight, pixels + (at & (size_t)tile.y));
                    if (passes == ROWS_FIRST_IN_BYTES)
                        sum = (Pixels){as_byte(sum.red + 0.5f), as_byte(sum.green + 0.5f), as_byte(sum.blue + 0.5f)};
                    shrunk[column] = sum;
                }
                Pixels *first = lines + (rows_end & tile.z) * tile.x + block;
                for (int channel = 0; channel < 3; channel++)
                    lay_down((Floats *)shrunk + channel, (Floats *)first + channel, 3 * tile.x);
            }
        }

        for (int block = 0; block < blocks; block++) {
            Pixels sum = nothing;
            for (int tap = 0; tap < (is_bar ? 0 : taps.y); tap++)
                sum = weighed(sum, row_weights[tap * pitch.y + y], lines + (start + tap & tile.z) * tile.x + block);
            Ints columns = left + LANES * block + WIDE(vload)(0, COUNTING);
            Ints shows_frame = (columns >= content.x) & (columns < (is_bar ? 0 : content.z));
            sum.red = shows_frame ? within_bytes(sum.red) : padding;
            sum.green = shows_frame ? within_bytes(sum.green) : padding;
            sum.blue = shows_frame ? within_bytes(sum.blue) : padding;
            store_block(target, size, left + LANES * block, y, sum, gain, bias);
        }
    }
}
