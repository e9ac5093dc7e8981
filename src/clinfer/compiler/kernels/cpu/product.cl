// A work-item multiplies a strip of rows by a band of {{ band_panels }} panels of packed weights. It keeps {{ tile_rows }} x {{ vectors }} vectors of sums in
// registers, and takes the depth in blocks whose weights stay in the cache from one tile to the next.
{% from "cpu/tiles.cl" import each, over_tile %}
{% set V = holes.sum_type ~ width %}
{% set format = holes.product.format %}
{% set tile_sums = tile_rows * vectors %}
{% if batches_first %}
// A convolution's groups lie side by side in each pixel, so they take a strip one after the other.
const {{ index }} batch = get_group_id(0) % {{ size(holes.batches) }}, item = get_group_id(0) / {{ size(holes.batches) }};
{% else %}
const {{ index }} item = get_group_id(0), batch = item / {{ size(strips * bands) }};
{% endif %}
{% if bands_first %}
const {{ index }} band = item % {{ size(bands) }}, strip = item / {{ size(bands) }} % {{ size(strips) }};
{% else %}
const {{ index }} strip = item % {{ size(strips) }}, band = item / {{ size(strips) }} % {{ size(bands) }};
{% endif %}
const {{ index }} least = {{ size(tiles // strips) }}, longer = {{ size(tiles % strips) }};
const {{ index }} first_tile = strip * least + min(strip, longer);
const int tiles = least + (strip < longer);
{% if skips_zeros %}
{% include "cpu/nonzeros.cl" %}
#pragma nounroll
for ({{ index }} first_panel = band * {{ item_panels }}; first_panel < (band + 1) * {{ item_panels }}; first_panel += {{ band_panels }}) {
{% else %}
const {{ index }} first_panel = band * {{ band_panels }};
{% endif %}
const int panels = {{ band_panels if whole_bands else "min((%s)%d, %s - first_panel)" % (index, band_panels, size(panels)) }};
{% if format.bits %}
{% set piece = [holes.product.factors.size, 32] | min %}
__global const uint* codes = {{ holes.packed }} + first_panel * {{ holes.depth // format.codes_a_word * width * vectors }};
{{ V }} widened[{{ ([block_chunks, chunks] | min) * chunk }}][{{ vectors }}];
{% else %}
__global const {{ stored }}* const band_start = (__global const {{ stored }}*){{ holes.packed }} + (batch * {{ size(panels) }} + first_panel) * {{ size(holes.depth // per_word * width * vectors) }};
{% endif %}
{{ V }} sums[{{ strip_tiles if blocks != 1 else 1 }}][{{ tile_sums }}];
{% if fetches_weights %}
// The tiles fetch the next block's weights between them, slowly enough for memory to keep up.
const int pace = min(({{ unroll * step_bytes }} + tiles - 1) / tiles, 64);
{% endif %}

for (int block = 0; block < {{ size(blocks) }}; ++block) {
    const int first_chunk = block * {{ block_chunks }};
    const int end_chunk = min(first_chunk + {{ block_chunks }}, {{ size(chunks) }});
    const bool last = block == {{ size(blocks - 1) }};
    {% if format.bits %}
    // The block's weights are widened into the cache, once for all the tiles.
    for (int line = 0; line < (end_chunk - first_chunk) * {{ chunk }}; line += {{ piece }}, codes += {{ piece // format.codes_a_word * width * vectors }}) {
        #pragma nounroll
        for (int j = 0; j < {{ vectors }}; ++j) {
            {{ V }} scale, zero;
            {{ holes.factors("(first_chunk * %d + line) / %d" % (chunk, holes.product.factors.size), "first_panel * %d + j" % vectors, width, "scale", "zero") }}
            zero += {{ 2 ** format.bits }}.0f;
            #pragma nounroll
            for (int n = 0; n < {{ piece // format.codes_a_word }}; ++n) {
                const uint{{ width }} words = vload{{ width }}(n * {{ vectors }} + j, codes);
                {% for shift in codes.shifts(format) %}
                widened[line + n * {{ format.codes_a_word }} + {{ loop.index0 }}][j] = ({{ codes.raised("words", shift, format, width) }} - zero) * scale;
                {% endfor %}
            }
        }
    }
    {% endif %}
    for (int number = 0; number < tiles; ++number) {
        const {{ index }} first_row = (first_tile + number) * {{ tile_rows }};
        const int rows = {{ tile_rows if whole_tiles else "min((%s)%d, %s - first_row)" % (index, tile_rows, size(holes.rows)) }};
        const int kept = {{ "number" if blocks != 1 else 0 }};
        {{ index }} offsets[{{ tile_rows }}]{% for bound in range(holes.bounds) %}, row_bounds{{ bound }}[{{ tile_rows }}]{% endfor %};
        {{ each("i", tile_rows) }} {
            const {{ index }} row = {{ "first_row + i" if whole_tiles else "min(first_row + i, (%s)%s)" % (index, size(holes.rows - 1)) }};
            {{ holes.locate_row("row", "offsets[i]", "row_bounds{}[i]") }}
        }
        {% if format.bits %}
        const float* weights = (const float*)widened;
        {% else %}
        __global const {{ stored }}* weights = band_start + ({{ index }})first_chunk * {{ size(chunk * width * vectors) }};
        {% endif %}
        {% if fetches_weights %}
        const size_t steps = (end_chunk - first_chunk) * {{ size(chunk) }} * panels;
        __global const char* ahead = (__global const char*)(weights + steps * {{ width * vectors }}) + steps / {{ unroll }} * pace * number;
        {% endif %}
        #pragma nounroll
        for ({{ index }} panel = first_panel; panel < first_panel + panels; ++panel) {
            {% if fetch_row %}
            #ifndef ROUGH
            // What the epilogue reads and writes arrives while the sums are made.
            if (last) for ({{ index }} row = first_row; row < first_row + {{ tile_rows }}; ++row) {
                {{ fetch_row }}
            }
            #endif
            {% endif %}
            {{ V }} tile[{{ tile_sums }}];
            {{ over_tile("tile[{n}] = 0", tile_sums) }}
            #pragma nounroll
            for (int chunk = first_chunk; chunk < end_chunk; ++chunk, weights += {{ size(chunk * width * vectors) }}) {
                {{ index }} shift{% for bound in range(holes.bounds) %}, tap_bound{{ bound }}{% endfor %};
                {{ holes.locate_depth("chunk", chunk * per_word, "shift", "tap_bound{}") }}
                {{ left }}* lefts[{{ tile_rows }}];
                {% if holes.bounds %}
                bool inside[{{ tile_rows }}], is_any_inside = false;
                {{ each("i", tile_rows) }} is_any_inside |= inside[i] = {{ holes.inside("row_bounds{}[i]", "tap_bound{}") }};
                {% if skips_padding %}
                if (!is_any_inside) continue;
                {% endif %}
                {% endif %}
                {{ each("i", tile_rows) }} lefts[i] = {{ "!inside[i] ? (%s*)%s : " % (left, zeros) if holes.bounds }}({{ left }}*)({{ holes.left }} + (offsets[i] + shift));
                {% if row_step %}
                // The weights are few and stay in the cache, so it is the rows of a later tile that are fetched.
                __global const char* const ahead = (__global const char*)(lefts[0] + {{ 2 * tile_rows * row_step }});
                {% endif %}
                add_steps(tile, lefts, {{ size(stride) }}, weights, {{ size(chunk) }}, {{ "ahead, pace" if fetches_weights else "ahead, %d" % row_pace if row_step else "0, 0" }});
                {% if fetches_weights %}
                ahead += {{ size(chunk // unroll) }} * pace;
                {% endif %}
            }
            {% if blocks != 1 %}
            // Each block is summed apart, which keeps a long sum's rounding errors small.
            if (block) {
                {{ over_tile("tile[{n}] += sums[kept][{n}]", tile_sums) }}
            }
            {% endif %}
            {{ over_tile("sums[kept][{n}] = tile[{n}]", tile_sums) }}
            if (!last) continue;

            {% if from_registers %}
            #pragma unroll
            for (int i = 0; i < {{ tile_rows }}; ++i) {
                if (i >= rows) continue;
            {% else %}
            #pragma nounroll
            for (int i = 0; i < rows; ++i) {
            {% endif %}
                const {{ index }} row = first_row + i;
                const {{ V }}* const results = sums[kept] + i * {{ vectors }};
                {% include "cpu/finish_row.cl" %}
            }
        }
    }
}
{% if skips_zeros %}
}
done:;
{% endif %}
