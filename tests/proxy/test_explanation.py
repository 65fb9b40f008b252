import math
from html.parser import HTMLParser

import pytest
from fixtures.tiny_models import ReferenceDecoder

from regraft import explain
from regraft.proxy.model import get_runtime
from regraft.report.explanation import render_explanation_page


def test_probabilities_match_reference(model, reference_decoder, model_paths):
    explanation = explain(model, "Why?", max_new_tokens=6)
    token_ids = model.generate("Why?", max_new_tokens=6).token_ids
    base_decoder = ReferenceDecoder(model_paths[0])
    total_shifts = 0
    for index, position in enumerate(explanation.positions):
        base_probabilities = base_decoder.compute_logits("Why?", token_ids[:index]).softmax(0)
        shifts = reference_decoder.compute_logits("Why?", token_ids[:index]).softmax(0) - base_probabilities
        total_shifts += shifts
        assert position.shift == pytest.approx(float(shifts[token_ids[index]]), abs=1e-4)
        assert position.top_tokens["base"][0].probability == pytest.approx(float(base_probabilities.max()), abs=1e-4)
    actual = [explanation.promoted[0].shift, explanation.suppressed[0].shift]
    assert actual == pytest.approx([float(total_shifts.max()), float(total_shifts.min())], abs=1e-4)


def test_probabilities_include_plausibility_mask(model):
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "alpha": 5, "plausibility": 0.5}
    expected = [math.exp(logprob) for logprob in model.generate("Why?", logprobs=0, **options).logprobs]
    positions = explain(model, "Why?", **options).positions
    assert [position.probability["proxy"] for position in positions] == pytest.approx(expected, abs=1e-4)
    runtime = get_runtime(model)
    token_ids = model.generate("Why?", **options).token_ids
    unmasked_request = runtime.create_scoring_request(model.lineup.encoder.encode_text("Why?"), token_ids, alpha=5)
    [unmasked] = runtime.engine.run_requests([unmasked_request])
    assert unmasked.get_score().logprob < sum(map(math.log, expected)) - 1


def test_page_escapes_prompt(model):
    names = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: names.update([tag, *(name for name, _ in attributes)])
    explanation = explain(model, '<script src="x"></script><img onerror=1>', max_new_tokens=40)
    parser.feed(render_explanation_page(explanation))
    assert "span" in names
    assert not names & {"script", "img", "src", "href", "onerror"}
