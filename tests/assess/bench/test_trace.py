import pytest

from clinfer import ClinferError, ClinferWarning
from clinfer.assess.bench.trace import read_trace


def read(tmp_path, content, inputs=()):
    path = tmp_path / "trace.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(path, "wanted", inputs)


SAME_TRACE = {
    "plain": "time,batch\n0,1\n0.25,8\n1.5,2\n",
    "semicolons and decimal commas": "time;batch\r\n0;1\r\n0,25;8\r\n1,5;2\r\n",
    "three decimals": "time;batch\n1,000;1\n1,250;8\n2,500;2\n",
    "quoted decimal commas": 'time,batch\n0,1\n"0,25",8\n"1,5",2\n',
    "a byte-order mark": "\ufefftime,batch\n0,1\n0.25,8\n1.5,2",
    "UTF-16 with tabs": "time\tbatch\r\n0\t1\r\n0.25\t8\r\n1.5\t2\r\n".encode("utf-16"),
    "a title and blank rows": "Août, 1;\n;;\nTime (s);Batch;\n0;1;\n\n;;\n0,25;8;\n1,5;2;\n".encode("cp1252"),
    "a separator line": "sep=;\ntime;batch\n0;1\n0.25;8\n1.5;2\n",
    "thousands": "time_ms;batch\n1.000,0;1\n1.250,0;8\n2.500,0;2\n",
    "out of order": "batch,time\n2,11.5\n1,10\n8.0,10.25\n",
    "milliseconds since 1970": "timestamp,rows\n1700000000000,1\n1700000000250,8\n1700000001500,2\n",
    "dates": "time,batch\n2025-01-31T23:59:59Z,1\n2025-02-01T00:59:59.25+01:00,8\n2025-02-01 00:00:00.5,2\n",
    "local dates": "time,batch\n2/1/2025 1:00:00 PM,1\n2/1/2025 1:00:00.25 PM,8E+00\n2/1/2025 1:00:01.5 PM,2",
    "days apart": "Date;Time;batch\n30.1.2025;23:59:59;1\n30.1.2025;23:59:59,25;8\n31.1.2025;0:00:00,5;2",
    "a title that names a time": "Report;Load\nTime;14:30\nBy;us\ntime;batch\n0;1\n0,25;8\n1,5;2\n",
    "a title that could be a header": "Arrival;;\n\ntime;batch\n0;1\n0,25;8\n1,5;2\n",
    "times of day": "time;batch\n9:00:00;1\n9:00:00,25;8\n9:00:01,5;2\n",
    "JSON lines": '{"time": 0, "batch": 1}\n\n{"time": 0.25, "batch": 8}\r\n{"time": 15e-1, "batch": 2}\n',
    "other names": "Start time (ms),Request size\n0,1\n250,8\n1500,2\n",
    "a log's names": "sent_at,batchSize\n0,1\n0.25,8\n1.5,2\n",
    "several models": "time,model,batch\n0,other,5\n1,wanted,1\n1.25,wanted,8\n2.5,wanted,2\n",
    "a model's spellings": "time,model,batch\n0,other,5\n1,Wanted,1\n1.25,wanted.onnx,8\n2.5,WANT ED,2\n",
    "a model's marks": "time,model,batch\n0,other,5\n1,wanted.,1\n1.25,\uff57anted,8\n2.5,wanted,2\n",
    "one model's spellings": '{"time": 0, "batch": 1, "model": "wanted"}\n'
    '{"time": 0.25, "batch": 8, "model": " Wanted\u00a0"}\n{"time": 1.5, "batch": 2}',
}


@pytest.mark.parametrize("form", SAME_TRACE)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, form):
    arrivals = read(tmp_path, SAME_TRACE[form])
    assert [(one.seconds, one.sizes["batch"]) for one in arrivals] == [(0, 1), (0.25, 8), (1.5, 2)]


def test_a_single_column_may_have_decimal_commas(tmp_path):
    assert [one.seconds for one in read(tmp_path, "time\n0\n0,5\n")] == [0, 0.5]


def test_columns_may_name_inputs_and_open_sizes(tmp_path, text_model):
    with pytest.warns(ClinferWarning, match="customer"):
        first, second = read(tmp_path, "time,ids,words,customer\n0,2x7,,a\n1,,9,b\n", text_model.inputs)
    assert (first.shapes, second.sizes) == ({"ids": (2, 7)}, {"words": 9})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("time,batch\n0,1\nsoon,2\n", "line 3: 'soon' is not a number"),
        ("Title\n\ntime,batch\n0,1\n\n1,-2\n", "line 6: '-2' is no size"),
        ("time,batch\n0,1\n0,25,8\n", "line 3: there are more values"),
        ("time;batch\n0,5;1\n1.5;1\n", "line 3: '1.5' has another decimal mark"),
        ("time;batch\n0;1\n1.250;1\n", "line 3: '1.250' may be a fraction or thousands"),
        ('time_ms\n500\n"1,250"\n', "line 3: '1,250' may be a fraction or thousands"),
        ("time\n12:01.5\n", "line 2: .* lacks its hours or its seconds"),
        ("time\n1/31/2025 12:00\n", "line 2: .* lacks its hours or its seconds"),
        ("time,batch\n0,1\n,2\n", "line 3: the request has no 'time'"),
        ("time\n01/02/2025 10:00:00\n02/02/2025 10:00:00\n", "line 3: .* day or its month first"),
        ("time\n45688.5\n45688.500012\n", "line 2: .* seconds or a date"),
        ("time,batch\n#DIV/0!,1\n1,2\n", "line 2: '#DIV/0!' is no time"),
        ("time,batch\n0,1\n1,\n", "line 3: the request has no size"),
        ("time\n23:59:59\n00:00:01\n", "line 3: .* midnight"),
        ('time,batch\n0,1\n"1,2\n', "line 3"),
        ('{"time": 0}\n{"time": \n', "line 2: it is not valid JSON"),
        ('{"time": 0}\n{"time": NaN}\n', "line 2: 'nan' is not a number"),
        ('{"version": 2, "time": 0}\n', "line 1: its version"),
        ('[\n {"time": 0}\n]', "one JSON list"),
        ("when,batch\n0,1\n", "no header with a column named 'time'"),
        ("time\n", "holds no requests"),
        ("time,model\n0,wanted\n1,\n2,other\n", "line 3: the request names no model"),
        (b"time\n0\n\x81\x8d\n", "trace.csv': it is not text"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(ClinferError, match=message):
        read(tmp_path, content)
