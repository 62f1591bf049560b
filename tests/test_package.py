import re
import subprocess
import sys
from pathlib import Path

import cbs_jax as cbs

PUBLIC = """
Answer Dataset Extrapolation Fit InputError LossTerms Prediction Problem Ramp RampResult Result Rule
Run ScanResult SearchResult Statistics adam amsgrad estimate extrapolate find_ramp fit follow_ramp
get_noise_scale get_statistics inverse_sqrt_schedule ladder load load_data load_text
make_model momentum parallel_sgd plan report scan search sgd step_decay_schedule steps_to_target
theory track_statistics value_and_grad with_eval_params
"""
THEORY = """
Assessment Constants Inputs adam_bound adam_decreasing_bound adam_inverse_sqrt_bound
adam_step_decay_bound assess b_star_estimate constants h sgd_decreasing_bound sgd_lower_bound
"""


def test_the_public_names_are_pinned_and_documented():
    assert (cbs.__all__, cbs.theory.__all__) == (PUBLIC.split(), THEORY.split())
    documented = set(re.findall(r"`(\w+)", (Path(__file__).parents[1] / "docs/api.md").read_text()))
    for module in cbs, cbs.theory, cbs.report:
        assert all(getattr(module, name) for name in module.__all__)
        assert set(module.__all__) <= documented


def test_importing_loads_nothing_heavy_and_starts_no_backend():
    program = """
import sys, cbs_jax.cli
assert not {"jax", "numpy"} & set(sys.modules)
cbs_jax.fit, cbs_jax.load, cbs_jax.theory
import cbs_jax.study.estimate, cbs_jax.study.search, cbs_jax.study.driver
assert "jax" not in sys.modules
cbs_jax.scan, cbs_jax.Problem, cbs_jax.adam(0.1), cbs_jax.track_statistics(), cbs_jax.load_data()
cbs_jax.search(lambda trial: [(9, 0)], batch_sizes=[1], target=1, max_steps=9)
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert not {"matplotlib", "tensorflow_datasets"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_only_an_nnx_model_needs_nnx():
    program = """
import sys
sys.modules["flax.nnx"] = None  # Importing it now fails.
import jax.numpy as jnp, cbs_jax as cbs, cbs_jax.cli.problems, cbs_jax.trainers.compiled.trainer
cbs.Problem.from_flax(cbs.make_model("mlp"), data=cbs.load_data().train)
cbs.value_and_grad(lambda w, x: (w * x).mean())(1.0, jnp.ones(2))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
