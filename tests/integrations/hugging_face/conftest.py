import pytest

pytest.importorskip("transformers")
pytest.register_assert_rewrite("tests.integrations.hugging_face.models")
