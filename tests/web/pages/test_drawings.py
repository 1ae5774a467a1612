"""The geometry of the lineage graph and of the chart."""

import re
from itertools import accumulate, combinations

from hypothesis import given
from hypothesis import strategies as st

from airflow_odf.web.pages import chart
from airflow_odf.web.pages.lineage import BOX_HEIGHT, BOX_WIDTH, Graph, draw

NAMES = [f"d{n}" for n in range(12)]
EDGES = st.lists(st.tuples(st.sampled_from(NAMES), st.sampled_from(NAMES)), max_size=20)


def drawn(edges, ids):
    graph = Graph()
    for edge in edges:
        graph.add(*edge)
    return graph, draw(graph, ids, {name: name for name in NAMES})


@given(EDGES, st.lists(st.sampled_from(NAMES), unique=True))
def test_boxes_keep_apart_and_count_what_is_left_out_even_in_a_cycle(edges, ids):
    graph, drawing = drawn(edges, ids)
    assert sorted(box.resource for box in drawing.boxes) == sorted(ids)
    for box in drawing.boxes:
        assert 0 <= box.x <= drawing.width - BOX_WIDTH
        assert 0 <= box.y <= drawing.height - BOX_HEIGHT
        assert box.more_inputs + box.more_outputs == sum(other not in ids for other in graph.neighbours(box.resource))
    for one, other in combinations(drawing.boxes, 2):
        assert abs(one.x - other.x) >= BOX_WIDTH or abs(one.y - other.y) >= BOX_HEIGHT


@given(EDGES)
def test_edges_join_their_ends_from_left_to_right_and_pass_behind_no_box(edges):
    edges = {tuple(sorted(edge)) for edge in edges if edge[0] != edge[1]}
    _, drawing = drawn(sorted(edges), NAMES)
    at = {(box.x, box.y + BOX_HEIGHT // 2): box.resource for box in drawing.boxes}
    joined = set()
    for path in drawing.edges:
        (x, y), *passed, end = [(int(x), int(y)) for x, y in re.findall(r"(\d+) (\d+)(?=[Ch]|$)", path)]
        assert x < end[0]
        assert not any(left == px and abs(middle - py) < BOX_HEIGHT for px, py in passed for left, middle in at)
        joined.add((at[x - BOX_WIDTH, y], at[end]))
    assert joined == edges


@given(
    st.lists(st.tuples(st.integers(0, 10**15), st.integers(0, 10**12)), min_size=1, max_size=20), st.integers(0, 10**16)
)
def test_the_chart_holds_every_point(steps, now):
    growth = list(zip(*(accumulate(column) for column in zip(*steps, strict=True)), strict=True))
    points = chart.chart(growth, now, exact=True).points
    assert all(chart.LEFT <= x <= chart.RIGHT and chart.TOP <= y <= chart.BOTTOM for x, y, _, _ in points)
    assert points[-1][2:] == growth[-1]
