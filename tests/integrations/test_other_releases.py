"""Importing packmul does no harm beside an unknown transformers, or another import hook."""

import importlib
import importlib.util
import sys
from types import ModuleType, SimpleNamespace

import torch

from packmul.integrations import pretrained
from packmul.integrations.importing import when_imported


def test_only_functions_with_the_known_parameters_are_wrapped():
    class Model(torch.nn.Module):
        @staticmethod
        def _load_pretrained_model(model, job):
            return model, job

        def save_pretrained(self, folder):
            return folder

    pretrained._wrap(modeling := ModuleType("modeling_utils"))
    choose = modeling.get_hf_quantizer = lambda config, quantization_config: None
    modeling.PreTrainedModel = Model
    pretrained._wrap(modeling)
    assert modeling.get_hf_quantizer is choose
    assert Model._load_pretrained_model(1, job=2) == (1, 2)
    assert hasattr(Model.save_pretrained, "__wrapped__")
    assert Model().save_pretrained("out") == "out"


def test_a_function_runs_once_though_another_finder_searches_again(tmp_path, monkeypatch):
    def search_again(name, path, target=None):
        if name != "watched" or searches:
            return None
        searches.append(name)
        return importlib.util.find_spec(name)

    searches, calls = [], []
    (tmp_path / "watched.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=search_again), *sys.meta_path])
    when_imported("watched", lambda module: calls.append(module.value))
    importlib.import_module("watched")
    del sys.modules["watched"]
    assert (searches, calls) == (["watched"], [7])
