{% set places = 2 %}
// A work-item multiplies {{ tile_rows }} rows by one panel of codes. One shift serves {{ places }} codes: each is masked where it lies,
// and joins the sum for its place. Places, zero point and scale come off once for each {{ piece }} weights.
{% from "cpu/tiles.cl" import declare_sums, each_sum %}
{% set V = "float" ~ width %}
{% set format = holes.product.format %}
{% set I = range(tile_rows) %}
{% set J = range(vectors) %}
const {{ index }} batch = 0, panel = get_group_id(0) / {{ size(tiles) }}, first_row = get_group_id(0) % {{ size(tiles) }} * {{ tile_rows }};
__global const uint* codes = {{ holes.packed }} + panel * {{ holes.depth // format.codes_a_word * width * vectors }};
{{ index }} shift;
{{ holes.locate_depth("0", holes.channels, "shift", "") }}
{% for i in I %}
__global const float* left{{ i }};
{
    const {{ index }} row = min(first_row + {{ i }}, ({{ index }}){{ size(holes.rows - 1) }});
    {{ index }} offset{% for bound in range(holes.bounds) %}, row_bound{{ bound }}{% endfor %};
    {{ holes.locate_row("row", "offset", "row_bound{}") }}
    left{{ i }} = {{ holes.left }} + (offset + shift);
}
{% endfor %}
{{ V }} totals[{{ tile_rows }}][{{ vectors }}];
{{ each_sum("totals[{i}][{j}] = 0.0f", tile_rows, vectors) }}
#pragma nounroll
for (int line = 0; line < {{ holes.depth }}; line += {{ piece }}) {
    {{ declare_sums(V, "0.0f", tile_rows, vectors * places) }}
    #pragma nounroll
    for (int first = line; first < line + {{ piece }}; first += {{ format.codes_a_word }}, codes += {{ width * vectors }}) {
        {% for j in J %}
        const uint{{ width }} words{{ j }} = vload{{ width }}({{ j }}, codes);
        {% if device.has_prefetch and j * width % 16 == 0 %}
        __builtin_prefetch(codes + {{ 1024 + j * width }}, 0, 2);
        {% endif %}
        {% endfor %}
        {% for shift in codes.shifts(format) | sort %}
        {% set part, place = codes.shifts(format).index(shift), loop.index0 % places %}
        {% for j in J %}
        {
            const {{ V }} code = convert_{{ V }}(as_int{{ width }}(words{{ j }} >> {{ shift - place * format.bits }}) & {{ (2 ** format.bits - 1) * 2 ** (place * format.bits) }});
            {% for i in I %}sum{{ i }}_{{ j * places + place }} += left{{ i }}[first + {{ part }}] * code{{ ";" if loop.last else ", " }}{% endfor %}

        }
        {% endfor %}
        {% endfor %}
    }
    {% for i in I %}
    const float8 eight{{ i }} = {% for n in range(piece // 8) %}vload8({{ n }}, left{{ i }} + line){{ ";" if loop.last else " + " }}{% endfor %}

    const float4 four{{ i }} = eight{{ i }}.lo + eight{{ i }}.hi;
    const float all{{ i }} = (four{{ i }}.x + four{{ i }}.z) + (four{{ i }}.y + four{{ i }}.w);
    {% endfor %}
    {% for j in J %}
    {
        {{ V }} scale, zero;
        {{ holes.prefetch_factors("line / %d" % holes.product.factors.size, "(panel * %d + %d) * %d" % (vectors, j, width), 512) if device.has_prefetch }}
        {{ holes.factors("line / %d" % holes.product.factors.size, "panel * %d + %d" % (vectors, j), width, "scale", "zero") }}
        {% for i in I %}
        totals[{{ i }}][{{ j }}] += ({% for place in range(places) %}sum{{ i }}_{{ j * places + place }} * 0x1p-{{ place * format.bits }}f {{ '-' if loop.last else '+' }} {% endfor %}zero * all{{ i }}) * scale;
        {% endfor %}
    }
    {% endfor %}
}
#pragma nounroll
for (int i = 0; i < min(({{ index }}){{ tile_rows }}, {{ size(holes.rows) }} - first_row); ++i) {
    const {{ index }} row = first_row + i;
    const {{ V }}* const results = totals[i];
    {% include "cpu/finish_row.cl" %}
}
