# shellcheck shell=bash
# Finds or installs what the tests need. Sourced from the root of the repository.

TOOLS=$PWD/.tools
export PATH=$PATH:$TOOLS/bin:$TOOLS/node_modules/.bin
GOLANGCI_LINT=v2.16.0
STYLUA=2.5.2

step() { printf '\n== %s (%d s)\n' "$*" "$SECONDS"; }
has() { command -v "$1" >/dev/null; }

go_modules() { git ls-files --cached --others --exclude-standard "*go.mod" | sed "s|^|./|; s|/go.mod$||" | sort; }

missing() {
  echo "Please install $1, and run this again." >&2
  exit 1
}

run_apt() {
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  [ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
  "${as_root[@]}" apt-get "$@"
}

update_apt() { [ -n "${APT_UPDATED:-}" ] || { run_apt update -qq && APT_UPDATED=1; }; }

# install_package APT_NAME BREW_NAME
install_package() {
  step "Installing $1"
  if has apt-get; then
    update_apt
    run_apt install -y -qq --no-install-recommends "$1" >/dev/null
  else
    has brew && brew install "$2"
  fi
}

# need COMMAND APT_NAME BREW_NAME
need() { has "$1" || install_package "$2" "$3" || missing "$1"; }

# Debian's redis-server package would also start a service. redis-tools has the same program under another name.
need_redis() {
  has redis-server && has redis-cli && return
  need redis-check-rdb redis-tools redis
  has redis-server || { mkdir -p "$TOOLS/bin" && ln -sf "$(command -v redis-check-rdb)" "$TOOLS/bin/redis-server"; }
}

need_twemproxy() { need nutcracker nutcracker nutcracker; }

# from_conda NAME SPEC...: installs into .tools/NAME
from_conda() { has micromamba && micromamba create -q -y -p "$TOOLS/$1" -c conda-forge "${@:2}" >/dev/null; }

link_from_conda() {
  from_conda "$1" "$1=$2" && mkdir -p "$TOOLS/bin" && ln -sf "$TOOLS/$1/bin/$1" "$TOOLS/bin/$1"
}

# Debian's nginx and caddy packages would also start a service on port 80, so they are only unpacked.
# unpack_package COMMAND PATH_IN_PACKAGE
unpack_package() {
  has apt-get || return
  step "Unpacking $1"
  update_apt
  mkdir -p "$TOOLS/bin" "$TOOLS/$1" &&
    (cd "$TOOLS/$1" && apt-get download -qq "$1" && dpkg-deb -x "$1"_*.deb .) &&
    ln -sf "$TOOLS/$1/$2" "$TOOLS/bin/$1"
}

# need_proxy COMMAND [PATH_IN_DEBIAN_PACKAGE]
need_proxy() {
  has "$1" || { has brew && brew install "$1"; } || link_from_conda "$1" '*' ||
    { [ -n "${2:-}" ] && unpack_package "$1" "$2"; } || missing "$1"
}

need_nginx() {
  PATH=$PATH:/usr/sbin
  has nginx || unpack_package nginx usr/sbin/nginx || need_proxy nginx
}
need_caddy() { need_proxy caddy usr/bin/caddy; }
need_traefik() { need_proxy traefik; } # Debian has no package

# apt has neither StyLua nor golangci-lint.
need_linters() {
  need luacheck lua-check luacheck
  if ! has stylua; then
    step "Installing StyLua"
    { has brew && brew install stylua; } || link_from_conda stylua "$STYLUA" ||
      { need npm npm node && npm install --silent --prefix "$TOOLS" "@johnnymorganz/stylua-bin@$STYLUA"; } ||
      missing StyLua
  fi
  # It can only check code for a Go release as new as the one that built it, and no package has such a build.
  if [ ! -x "$TOOLS/$GOLANGCI_LINT/golangci-lint" ]; then
    step "Installing golangci-lint"
    GOBIN=$TOOLS/$GOLANGCI_LINT GOGC=400 go install -ldflags=-w \
      "github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$GOLANGCI_LINT" || missing "golangci-lint 2"
  fi
  PATH=$TOOLS/$GOLANGCI_LINT:$PATH
}

# Any Chromium or Chrome will do.
need_chromium() {
  local browser
  for browser in chromium chromium-browser google-chrome google-chrome-stable \
    /Applications/Chromium.app/Contents/MacOS/Chromium "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"; do
    has "$browser" && return
  done
  install_package chromium google-chrome || missing Chromium
}

has_redis_py() { "$1" -c 'import redis.retry' 2>/dev/null && export SLUICE_TEST_PYTHON=$1; }

# For the examples in Python and Node.
need_other_languages() {
  has_redis_py python3 || has_redis_py /usr/bin/python3 || has_redis_py "$TOOLS/python/bin/python" ||
    { has apt-get && install_package python3-redis - && has_redis_py /usr/bin/python3; } ||
    { python3 -m venv "$TOOLS/python" && "$TOOLS/python/bin/pip" install -q redis && has_redis_py "$TOOLS/python/bin/python"; } ||
    missing "Python 3 with redis-py"
  need npm npm node
  [ -d examples/node/node_modules/redis ] || npm install --silent --no-package-lock --prefix examples/node
}
