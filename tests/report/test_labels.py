from dist_train.report.labels import shortened


def test_long_values_stay_apart():
    paths = [f"/{'data' * 20}/{name}.csv" for name in ("first", "second")]
    short = shortened([*paths, "a"], 40)
    assert [text[-9:] for text in short] == ["first.csv", "econd.csv", "a"]
    assert max(map(len, short)) <= 41
