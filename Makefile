# Each target sets up what it needs in .venv. To use another interpreter: make PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet -c constraints-dev.txt
# The tests start thousands of helpers, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# The newest Python for which conda-forge has CPU builds of torch and torchvision.
NEWEST := .venv-newest
NEWEST_PACKAGES := python=3.14 pytorch-cpu=2.10 'torchvision=0.25=cpu*' pip
# Without LD_LIBRARY_PATH a wheel may load the system's libstdc++, which is too old for this torch.
NEWEST_PYTEST := LD_LIBRARY_PATH=$(CURDIR)/$(NEWEST)/lib ASYNCLOAD_REQUIRE_TORCHVISION=1 $(CURDIR)/$(NEWEST)/bin/pytest
# A short run. For all of it: make test-newest NEWEST_TESTS=tests
NEWEST_TESTS ?= tests/formats/test_torchvision.py tests/formats/test_loading.py \
	tests/sources/test_saving.py tests/loader/test_batches.py tests/loader/test_scripts.py \
	tests/wrap/test_files.py tests/wrap/test_like_dataloader.py tests/cache/test_decoded.py \
	tests/cache/test_builds.py

# Every lower bound in pyproject.toml. torch comes from conda-forge, which has old CPU builds.
OLDEST := .venv-oldest
OLDEST_TORCH := $(shell sed -n 's/.*"torch>=\(.*\)",/\1/p' pyproject.toml)
# A short run. For more: make test-oldest OLDEST_TESTS=tests/loader
OLDEST_TESTS ?= tests/test_versions.py tests/formats/test_decoders.py tests/formats/test_loading.py \
	tests/formats/test_archives.py tests/storage/test_s3.py tests/sources/test_saving.py \
	tests/loader/test_collate.py tests/cache/test_builds.py

# What macOS lacks. A copy of the package is made in which these names and /proc cannot be found.
LINUX_ONLY := memfd_create|prctl|pidfd_open|waitid|sched_getaffinity|sched_setscheduler|RWF_NOWAIT
LINUX_ONLY := $(LINUX_ONLY)|posix_fallocate|MADV_(REMOVE|HUGEPAGE|DONTDUMP)|gnu_get_libc_version
LAPTOP := build/laptop
# Those that check what is delivered. Others check things that only Linux has, such as scouts.
LAPTOP_TESTS ?= tests/loader/test_batches.py tests/loader/test_bad_samples.py \
	tests/loader/test_stale_files.py tests/loader/test_chaos.py tests/records/test_loading.py \
	tests/streams/test_loading.py tests/wrap/test_surface.py tests/cache/test_versions.py

# Real Dataset classes and C libraries, for `wrap`. torchvision does not import beside .venv's torch.
DATASETS := .venv-datasets
DATASETS_PIP := $(DATASETS)/bin/pip install --quiet --no-compile

.PHONY: demo test test-slow test-datasets test-newest test-oldest test-laptop lint docs bench

demo: .venv/.core
	$(BIN)/asyncload demo

test: .venv/.dev
	$(BIN)/pytest -n 3 --dist loadfile

test-slow: .venv/.frameworks test-datasets
	$(BIN)/pytest -m slow -n 2 --dist loadfile

test-datasets: $(DATASETS)/.dev
	LD_LIBRARY_PATH=$(CURDIR)/$(DATASETS)/lib ASYNCLOAD_REAL_DATASETS=1 $(DATASETS)/bin/pytest tests/wrap/real

test-newest: $(NEWEST)/.dev
	$(NEWEST_PYTEST) -n 3 --dist loadfile $(NEWEST_TESTS)
	$(NEWEST_PYTEST) -m slow 'tests/docs/test_examples.py::test_page_runs[decoders.md]'

test-oldest: $(OLDEST)/.dev
	$(OLDEST)/bin/pytest -n 3 --dist loadfile $(OLDEST_TESTS)
	$(OLDEST)/bin/pytest -m slow tests/frameworks/test_lightning.py::test_resume_is_exact

test-laptop: $(NEWEST)/.dev
	rm -rf $(LAPTOP) && mkdir -p $(LAPTOP)
	cp -r asyncload benchmarks docs examples tests pyproject.toml README.md $(LAPTOP)
	ln -s $(CURDIR)/.tools $(LAPTOP)
	find $(LAPTOP)/asyncload -name '*.py' | xargs sed -E -i -e 's/\b($(LINUX_ONLY))\b/no_&/g' \
		-e 's#"(/?)proc/#"\1no-proc/#g; s/sys\.platform/"darwin"/; s/os\.uname\(\)\.sysname/"Darwin"/'
	cd $(LAPTOP) && PYTHONPATH=$$PWD $(NEWEST_PYTEST) -n 3 --dist loadfile $(LAPTOP_TESTS)

lint: .venv/.frameworks
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The pages link to ../examples, so the site has the layout of the checkout.
docs: .venv/.docs
	rm -rf site
	PATH="$(CURDIR)/$(BIN):$$PATH" zensical build --strict --clean
	@# No page may load a script, style, font or image from another host.
	! grep -rlE --include='*.html' '(src=|<link [^>]*href=)"?(https?:)?//' site
	mkdir site/examples && cp examples/*.py site/examples
	echo '<meta http-equiv="refresh" content="0; url=docs/index.html">' > site/index.html
	@echo "To read it: $(PYTHON) -m http.server --bind 127.0.0.1 --directory site"

bench: .venv/.dev
	$(BIN)/python -m benchmarks

.venv/.core: pyproject.toml constraints-dev.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) -e .
	touch $@

.venv/.dev: .venv/.core
	$(PIP) -e ".[dev]"
	touch $@

.venv/.docs: .venv/.core
	$(PIP) -e ".[docs]"
	touch $@

.venv/.frameworks: .venv/.dev
	$(PIP) -e ".[frameworks]"
	touch $@

$(NEWEST)/conda-meta/history:
	micromamba create -y -q -p $(CURDIR)/$(NEWEST) --override-channels -c conda-forge $(NEWEST_PACKAGES)

$(NEWEST)/.dev: pyproject.toml constraints-dev.txt | $(NEWEST)/conda-meta/history
	grep -v '^torch==' constraints-dev.txt > $(NEWEST)/constraints.txt
	$(NEWEST)/bin/pip install --quiet -c $(NEWEST)/constraints.txt -e ".[dev]"
	touch $@

$(OLDEST)/.dev: pyproject.toml requirements-oldest.txt
	rm -rf $(OLDEST)
	micromamba create -y -q -p $(CURDIR)/$(OLDEST) --override-channels -c conda-forge \
		python=3.11 pytorch-cpu=$(OLDEST_TORCH) 'numpy<2' pip
	grep -oE '"[a-z0-9._-]+>=[0-9.]+' pyproject.toml | sed -E 's/"//; s/>=/==/; /^(torch|setuptools)=/d' \
		> $(OLDEST)/constraints.txt
	$(OLDEST)/bin/pip install --quiet --no-compile -c $(OLDEST)/constraints.txt \
		-r requirements-oldest.txt -e ".[image,audio,video,manifest,records,s3fs,plot,ray]"
	touch $@

$(DATASETS)/conda-meta/history:
	micromamba create -y -q -p $(CURDIR)/$(DATASETS) --override-channels -c conda-forge $(NEWEST_PACKAGES) 'torchaudio=2.10=cpu*'

$(DATASETS)/.dev: pyproject.toml constraints-dev.txt requirements-datasets.txt | $(DATASETS)/conda-meta/history
	grep -v '^torch==' constraints-dev.txt > $(DATASETS)/constraints.txt
	$(DATASETS_PIP) -c $(DATASETS)/constraints.txt -r requirements-datasets.txt -e .
	$(DATASETS_PIP) --no-deps ultralytics==8.4.190
	touch $@
