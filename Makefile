PYTHON ?= python3
VENV ?= .venv
# A prefix for whatever loads MaxText, AXLearn or libtpu, such as a command that cuts off the network.
OFFLINE ?=
# Set it where libtpu cannot be installed. The tests that compile for a TPU are then skipped.
export WITHOUT_LIBTPU ?=

BIN := $(VENV)/bin
READY := $(VENV)/.ready
QUIET := JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 DECOUPLE_GCLOUD=TRUE TPU_WORKER_HOSTNAMES=localhost $(OFFLINE)
JAX_VERSIONS ?= 0.4.33 0.4.38 0.5.3 0.6.0 0.6.1 0.6.2 0.8.3 newest
# More arguments for the quick tests.
PYTEST_ARGS ?=
# The seed and the number of the random launches that each record-*launches draws.
LAUNCHES ?= 101 120
WIDE_LAUNCHES ?= 402 300
GPU_LAUNCHES ?= 302 100
RECORD_ON_GPUS := $(QUIET) .envs/maxtext-gpu/bin/python scripts/record_launches.py
RECORD_LAUNCHES := $(QUIET) .envs/maxtext/bin/python scripts/record_launches.py

.PHONY: demo test lint docs test-browser test-jax test-frameworks test-install test-lowest \
	test-workflow test-hub bench calibrate import-maxtext record-maxtext \
	record-huggingface record-launches record-gpu-launches record-memory record-kernel-memory \
	record-fresh-memory record-post-training-memory \
	record-step-peaks step-errors record-traces record-everyday record-serving record-wide-launches record-post-training

demo: $(READY)
	$(BIN)/shardctl show llama3.1-70b -t v5p-128 --mesh fsdp=-1,tensor=4
	$(BIN)/shardctl dump llama3.1-70b -t v5e-256 -o build/a.json
	$(BIN)/shardctl dump llama3.1-70b -t v5e-256 'logical_axis_rules=[[embed_vocab,[]]]' -o build/b.json
	$(BIN)/shardctl diff build/a.json build/b.json || test $$? = 1

test: $(READY)
	$(BIN)/pytest -q -n 2 $(PYTEST_ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(READY)
	$(BIN)/python scripts/generate_docs.py
	$(BIN)/python scripts/quote_outputs.py

test-browser: $(READY)
	$(BIN)/pytest -q -m browser

test-jax: $(JAX_VERSIONS:%=.envs/jax-%/.ready)
	JAX_VERSIONS="$(JAX_VERSIONS)" $(QUIET) $(BIN)/pytest -q -n 2 -m jax_matrix

test-frameworks: .envs/maxtext/.ready .envs/maxtext-gpu/.ready .envs/axlearn/.ready .envs/jax-newest/.ready \
	.envs/gpu/.ready .envs/gpu-0.8.3/.ready
	$(QUIET) $(BIN)/pytest -q -n 2 -rfEs -m frameworks

test-lowest: .envs/lowest/.ready
	.envs/lowest/bin/pytest -q -n 2 $(PYTEST_ARGS)

test-workflow: $(READY)
	ACTIONLINT="$$(scripts/find-actionlint)" $(BIN)/pytest -q -m actionlint

test-hub: $(READY)
	$(BIN)/pytest -q -m hub

test-install: $(READY)
	UV=$(abspath $(BIN))/uv sh scripts/check-install

bench: .envs/maxtext/.ready .envs/maxtext-gpu/.ready
	$(QUIET) $(BIN)/python benchmarks/run.py .envs/maxtext/bin/python .envs/maxtext-gpu/bin/python

calibrate: $(READY)
	$(BIN)/python scripts/calibrate_memory.py
	$(BIN)/python scripts/calibrate_time.py

record-maxtext: .envs/maxtext/.ready
	$(BIN)/python scripts/maxtext_cases.py 2 300 | \
		$(QUIET) .envs/maxtext/bin/python scripts/record_maxtext.py fixtures/maxtext-states.jsonl.xz

record-everyday: .envs/maxtext/.ready
	$(BIN)/python scripts/listed_cases.py scripts/everyday_cases.txt | \
		$(QUIET) .envs/maxtext/bin/python scripts/record_maxtext.py fixtures/maxtext-everyday.jsonl.xz

record-serving: .envs/maxtext/.ready
	$(BIN)/python scripts/listed_cases.py scripts/serving_cases.txt | \
		$(QUIET) .envs/maxtext/bin/python scripts/record_serving.py fixtures/maxtext-serving.jsonl.xz

record-launches: .envs/maxtext/.ready
	mkdir -p build
	$(BIN)/python scripts/launch_cases.py $(LAUNCHES) | $(RECORD_LAUNCHES) build/launches.jsonl
	$(BIN)/python scripts/launch_agreement.py --fixes build/launches.jsonl | $(RECORD_LAUNCHES) build/fixed.jsonl
	cat build/launches.jsonl build/fixed.jsonl | xz -9 > fixtures/maxtext-launches.jsonl.xz
	$(BIN)/python scripts/launch_agreement.py build/launches.jsonl build/fixed.jsonl

record-wide-launches: .envs/maxtext/.ready
	mkdir -p build
	$(BIN)/python scripts/launch_cases.py $(WIDE_LAUNCHES) wide | $(RECORD_LAUNCHES) build/wide.jsonl verdicts
	xz -9 < build/wide.jsonl > fixtures/maxtext-wide-launches.jsonl.xz
	$(BIN)/python scripts/launch_agreement.py build/wide.jsonl

record-post-training: .envs/maxtext-tunix/.ready
	mkdir -p build
	$(BIN)/python scripts/post_training_cases.py | \
		$(QUIET) .envs/maxtext-tunix/bin/python scripts/record_post_training.py build/post-training.jsonl
	xz -9 < build/post-training.jsonl > fixtures/maxtext-post-training.jsonl.xz

record-gpu-launches: .envs/maxtext-gpu/.ready
	mkdir -p build
	$(BIN)/python scripts/launch_cases.py $(GPU_LAUNCHES) gpu | $(RECORD_ON_GPUS) build/gpu.jsonl gpu
	$(BIN)/python scripts/launch_agreement.py --fixes build/gpu.jsonl | $(RECORD_ON_GPUS) build/gpu-fixed.jsonl gpu
	cat build/gpu.jsonl build/gpu-fixed.jsonl | xz -9 > fixtures/maxtext-gpu-launches.jsonl.xz
	$(BIN)/python scripts/launch_agreement.py build/gpu.jsonl build/gpu-fixed.jsonl

import-maxtext: .envs/maxtext/.ready
	$(QUIET) .envs/maxtext/bin/python scripts/import_maxtext.py

record-huggingface: .envs/transformers/.ready
	.envs/transformers/bin/python scripts/record_huggingface.py > fixtures/huggingface-counts.jsonl

record-memory: .envs/maxtext/.ready .envs/maxtext-gpu/.ready
	$(BIN)/python scripts/memory_cases.py 21 64 tpu largest | \
		$(QUIET) .envs/maxtext/bin/python scripts/record_memory.py > fixtures/peak-memory/held-out.jsonl
	$(BIN)/python scripts/memory_cases.py 22 16 gpu largest | \
		$(QUIET) .envs/maxtext-gpu/bin/python scripts/record_memory.py >> fixtures/peak-memory/held-out.jsonl

record-kernel-memory: .envs/maxtext-gpu/.ready
	$(BIN)/python scripts/memory_cases.py 23 14 gpu-kernels | \
		$(QUIET) .envs/maxtext-gpu/bin/python scripts/record_memory.py > fixtures/peak-memory/gpu-kernels.jsonl

record-fresh-memory: .envs/maxtext-gpu/.ready
	$(BIN)/python scripts/memory_cases.py 24 30 gpu largest | \
		$(QUIET) .envs/maxtext-gpu/bin/python scripts/record_memory.py > fixtures/peak-memory/fresh.jsonl

record-post-training-memory: .envs/maxtext-tunix/.ready
	$(QUIET) $(BIN)/python scripts/record_post_training_memory.py .envs/maxtext-tunix/bin/python \
		< scripts/post_training_peaks.txt > fixtures/peak-memory/post-training.jsonl

record-step-peaks: .envs/maxtext-gpu/.ready
	$(QUIET) $(BIN)/python scripts/step_peaks.py .envs/maxtext-gpu/bin/python record

step-errors: .envs/jax-newest/.ready .envs/maxtext/.ready
	$(QUIET) $(BIN)/python scripts/step_peaks.py .envs/jax-newest/bin/python
	$(QUIET) $(BIN)/python scripts/time_recipes.py .envs/maxtext/bin/python

record-traces: .envs/jax-newest/.ready .envs/tpu-0.8.3/.ready .envs/gpu/.ready
	$(QUIET) $(BIN)/python scripts/record_traces.py

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(VENV) --editable '.[dev]'
	touch $@

# Only shardctl's own dependencies are held down: those of the tests have no lower bounds.
.envs/lowest/.ready: $(READY)
	$(BIN)/uv venv --quiet --clear --python $(VENV) .envs/lowest
	$(BIN)/uv pip compile --quiet --no-deps --resolution lowest-direct pyproject.toml -o .envs/lowest/pins.txt
	$(BIN)/uv pip install --quiet --python .envs/lowest --constraint .envs/lowest/pins.txt --editable '.[dev]'
	touch $@

# One environment per framework and per JAX: its Python, then its packages.
ENV_maxtext := 3.12 --resolution=lowest-direct 'maxtext[tpu]==0.2.7' typeguard==2.13.3 jax==0.12.1 jaxlib==0.12.1 libtpu==0.0.55
ENV_maxtext-gpu := $(ENV_maxtext) 'jax[cuda13-local]==0.12.1' 'nvidia-cuda-nvcc>=13.0.88' jax-triton==0.4.1
ENV_maxtext-tunix := $(ENV_maxtext-gpu) google-tunix==0.1.8 --overrides scripts/tunix-overrides.txt
ENV_axlearn := 3.11 axlearn==0.0.1.post20240213000026 'setuptools<81' sentencepiece==0.1.99 'scipy<1.13'
ENV_transformers := 3.11 transformers==5.27.1 torch
ENV_gpu := 3.12 'jax[cuda13-local]' nvidia-cuda-nvcc
# AXLearn's JAX, whose CUDA compiler can do less without a GPU.
ENV_gpu-0.8.3 := 3.12 'jax[cuda13-local]==0.8.3' nvidia-cuda-nvcc
# Flax 0.12.12 cannot be imported under JAX 0.12.2, so only ENV_gpu has the very newest.
ENV_jax-newest := 3.12 'jax[tpu]<0.12.2' flax optax equinox keras 'haliax>=1.4.dev0'
ENV_tpu-0.8.3 := 3.11 'jax[tpu]==0.8.3'
ENV_jax-0.4.33 := 3.10 jax==0.4.33 jaxlib==0.4.33 flax==0.10.4 optax==0.2.5 equinox
ENV_jax-0.4.38 := 3.10 jax==0.4.38 jaxlib==0.4.38 flax==0.10.4 optax==0.2.5 equinox
ENV_jax-0.5.3 := 3.11 jax==0.5.3 jaxlib==0.5.3 flax==0.10.6 optax==0.2.9 equinox
ENV_jax-0.6.0 := 3.11 jax==0.6.0 jaxlib==0.6.0 flax==0.11.2 optax==0.2.9 equinox
ENV_jax-0.6.1 := 3.11 jax==0.6.1 jaxlib==0.6.1 flax==0.11.2 optax==0.2.9 equinox
ENV_jax-0.6.2 := 3.11 jax==0.6.2 jaxlib==0.6.2 flax==0.11.2 optax==0.2.9 equinox
ENV_jax-0.8.3 := 3.11 jax==0.8.3 jaxlib==0.8.3 flax==0.12.6 optax==0.2.9 equinox

.envs/%/.ready: | $(READY)
	$(BIN)/uv venv --quiet --clear --python "$$(scripts/find-python $(firstword $(ENV_$*)))" .envs/$*
	echo $(if $(WITHOUT_LIBTPU),libtpu) > .envs/$*/left-out.txt
	$(BIN)/uv pip install --quiet --compile-bytecode --python .envs/$* --excludes .envs/$*/left-out.txt \
		$(wordlist 2,99,$(ENV_$*))
	touch $@
