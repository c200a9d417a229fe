import shutil
from xml.etree import ElementTree

import pytest

import graphkit as C
from graphkit.logging import graph

AWKWARD = 'a"]; b -> c \\N &lt; <i>\n\0é\\'


def model():
    x = C.input_variable(2, name="x")
    return C.relu(C.layers.Dense(3, name="dense")(x), name="top")


def test_searches_enter_blocks_only_when_asked():
    z = model()
    assert [x.name for x in graph.depth_first_search(z, bool)] == ["top", "dense", "W", "b", "x"]
    assert [x.name for x in graph.get_node_outputs(z)] == ["top", "dense"]

    def is_product(item):
        return isinstance(item, C.Function) and item.op_name == "Times"

    assert graph.depth_first_search(z, is_product) == []
    (product,) = graph.depth_first_search(z, is_product, depth=-1)
    assert graph.find_by_uid(z, product.uid, depth=1) is product
    assert graph.find_by_name(z.output, "W") is z.W
    assert graph.find_by_name(z, "absent") is None


def test_an_ambiguous_name_is_refused():
    both = model() + model()
    assert len(graph.find_all_with_name(both, "top")) == 2
    with pytest.raises(ValueError, match="2 things"):
        graph.find_by_name(both, "top")


def test_plot_lists_nodes_from_the_inputs_up():
    x = C.input_variable(2)
    inner = C.tanh(x)
    outer = C.relu(inner)
    first, second = inner.output.uid, outer.output.uid
    assert graph.plot(outer) == f"Tanh({x.uid}) -> {first};\n\nReLU({first}) -> {second};\n"


def test_deep_graphs_and_cycles_are_plotted(tmp_path):
    x, state = C.sequence.input_variable(2), C.placeholder()
    z = C.sequence.past_value(state) + x
    z = z.replace_placeholders({state: z.output})
    for _ in range(1500):
        z = C.tanh(z)
    assert graph.plot(z, tmp_path / "deep.dot").count("->") == 1502
    # The sum and the delay have a second input each, and one edge leaves the root.
    assert (tmp_path / "deep.dot").read_text().count("->") == 1505


def test_names_stay_inside_their_labels(tmp_path):
    graph.plot(C.input_variable(2, name=AWKWARD) + 1, tmp_path / "g.dot")
    expected = r'"Input\na\"]; b -> c \\N &amp;lt; <i>\\n\\x00é\\"'
    assert expected in (tmp_path / "g.dot").read_text(encoding="utf-8")


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_shows_names_as_they_are(tmp_path):
    for name in ("g.svg", "g.PNG"):
        graph.plot(C.input_variable(2, name=AWKWARD) + 1, tmp_path / name)
    texts = ElementTree.parse(tmp_path / "g.svg").getroot().itertext()
    assert r'a"]; b -> c \N &lt; <i>\n\x00é' + "\\" in texts
    assert (tmp_path / "g.PNG").read_bytes()[1:4] == b"PNG"


def test_a_picture_that_cannot_be_made_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="needs Graphviz"):
        graph.plot(model(), tmp_path / "g.png")
    with pytest.raises(ValueError, match="svg"):
        graph.plot(model(), tmp_path / "g.txt")
    assert not list(tmp_path.iterdir())
