// A work-item multiplies a strip of rows by a band of {{ band_panels }} panels of packed weights, {{ block }} deep at a time, with fewer
// multiplications than terms. A row of zeros goes first, whose sums are the columns' unwanted terms.
{% from "cpu/tiles.cl" import each %}
{% set most_rows = strip_tiles * tile_rows %}
{% set across = width * vectors %}
{% set fetches_a_part = part // 16 * 10 %}
const {{ index }} strip = get_group_id(0) % {{ size(strips) }}, batch = 0;
const int first_panel = get_group_id(0) / {{ size(strips) }} * {{ band_panels }};
const {{ index }} least = {{ size(holes.rows // strips) }}, longer = {{ size(holes.rows % strips) }};
const {{ index }} first_row = strip * least + min(strip, longer);
const int rows = least + (strip < longer), tiles = rows / {{ tile_rows }} + 1;
const int pace = min({{ 4 * part * across // fetches_a_part }} / tiles + 1, 64);
float16 levelled[{{ most_rows }}][{{ block // width }}], sums[{{ most_rows * vectors }}], totals[{{ band_panels if holes.depth > block else 1 }}][{{ most_rows }}][{{ vectors }}];
float2 facts[{{ most_rows }}];
__global const float* lefts[{{ most_rows }}];

#pragma nounroll
for (int block = 0; block < {{ holes.depth // block }}; ++block) {
    const bool last = block == {{ holes.depth // block - 1 }};
    {{ index }} shift{% for bound in range(holes.bounds) %}, tap_bound{{ bound }}{% endfor %};
    {{ holes.locate_depth("block", block, "shift", "tap_bound{}") }}
    #pragma nounroll
    for (int place = 0; place < tiles * {{ tile_rows }}; ++place) {
        const {{ index }} row = first_row + clamp(place - 1, 0, rows - 1);
        {{ index }} offset{% for bound in range(holes.bounds) %}, row_bound{{ bound }}{% endfor %};
        {{ holes.locate_row("row", "offset", "row_bound{}") }}
        lefts[place] = {{ "!(%s) ? %s : " % (holes.inside("row_bound{}", "tap_bound{}"), zeros) if holes.bounds }}{{ holes.left }} + (offset + shift);
    }
    #ifndef ROUGH
    #pragma nounroll
    for (int place = 1; place < tiles * {{ tile_rows }}; ++place) {
        facts[place] = level_row(levelled[place], lefts[place], {{ block // width }}, lefts[min(place + 2, rows)]);
    }
    #endif
    facts[0] = 0.0f;
    for (int n = 0; n < {{ block // width }}; ++n) levelled[0][n] = 0.0f;

    #pragma nounroll
    for (int panel = first_panel; panel < first_panel + {{ band_panels }}; ++panel) {
        __global const float* const weights = {{ holes.packed }} + ((size_t)panel * {{ holes.depth }} + block * {{ block }}) * {{ across }};
        #ifdef ROUGH
        for (int n = 0; n < tiles * {{ tile_rows * vectors }}; ++n) sums[n] = 0.0f;
        add_steps_roughly(sums + {{ vectors }}, lefts + 1, 1, weights, {{ block }}, rows);
        #else
        // How far it is to the band's next panel, or else to its next block or to the next band.
        const long onward = panel < first_panel + {{ band_panels - 1 }} ? {{ holes.depth }} : last ? {{ block }} : {{ block - (band_panels - 1) * holes.depth }};
        #pragma nounroll
        for (int done = 0; done < {{ block }}; done += {{ part }}) {
            // The tiles fetch the next part's weights between them.
            __global const char* ahead = (__global const char*)(weights + (done < {{ block - part }} ? done + {{ part }} : onward) * {{ across }});
            #pragma nounroll
            for (int first = 0; first < tiles * {{ tile_rows }}; first += {{ tile_rows }}, ahead += {{ fetches_a_part }} * pace) {
                float16* const tile = sums + first * {{ vectors }};
                if (!done) {
                    {{ each("n", tile_rows * vectors) }} tile[n] = -facts[first + n / {{ vectors }}].y;
                }
                add_crossed_steps(tile, (const float*)levelled[first] + done, {{ block }}, {{ part }}, (__global const float16*)weights + done * {{ vectors }}, ahead, pace);
            }
        }
        #endif

        #pragma nounroll
        for (int place = 1; place <= rows; ++place) {
            float16 results[{{ vectors }}];
            {{ each("j", vectors) }} results[j] = sums[place * {{ vectors }} + j] - sums[j];
            #ifndef ROUGH
            const float unscale = facts[place].x;
            float16 smallest = INFINITY, largest = 0.0f;
            {{ each("j", vectors) }} {
                const float16 size = fabs(results[j]);
                smallest = size < smallest ? size : smallest, largest = size > largest ? size : largest;
                results[j] *= unscale;
            }
            // Where the unwanted terms' rounding could show, in one result or in them all, the row is summed plainly.
            const bool is_clear = all(smallest >= {{ usual_sum / 2 ** 14 }}f) && any(largest >= {{ usual_sum / 4 }}f);
            if (!(is_clear && unscale > 0.0f) && unscale != 0.0f) {
                {{ each("j", vectors) }} results[j] = 0.0f;
                add_steps(results, lefts + place, 1, weights, {{ block }}, 0, 0);
            }
            #endif
            {% if holes.depth > block %}
            float16* const total = totals[panel - first_panel][place];
            if (block) {
                {{ each("j", vectors) }} results[j] += total[j];
            }
            if (!last) {
                {{ each("j", vectors) }} total[j] = results[j];
                continue;
            }
            {% endif %}
            const {{ index }} row = first_row + place - 1;
            {% include "cpu/finish_row.cl" %}
        }
    }
}
