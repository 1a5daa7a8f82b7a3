from codebrim_tools import api


def test_results_have_short_reprs_and_tables(release_files):
    evaluation, model = api.evaluate("dataset", model="run"), api.load("run")
    training, survey = api.train("dataset", "run", resume=True), api.detect("run", "images", "new")
    tabular = [evaluation, training, survey, model("images/p001.jpg"), api.predict("classifier", "images")]
    tabular += [
        api.evaluate_classifier("dataset", "classifier"),
        api.train_classifier("dataset", "classifier", resume=True),
    ]
    others = [model, training.record, evaluation.alone, api.check("dataset"), api.convert("dataset", "yolo")]

    assert [repr(result) for result in tabular + others if len(repr(result)) > 700] == []
    assert all(len(result.to_pandas()) for result in tabular)
    assert evaluation.to_pandas().ap["Crack"] == evaluation.classes["Crack"].ap
    assert [len(result.plot().axes) for result in tabular if hasattr(result, "plot")] == [2, 2, 3, 2]
