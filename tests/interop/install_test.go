package interop

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/testredis"
)

const modulePath = "github.com/sluice/sluice"

func runCommand(t *testing.T, dir string, env []string, name string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	command := exec.CommandContext(t.Context(), name, args...)
	command.Dir, command.Env, command.Stderr = dir, append(os.Environ(), env...), &stderr
	output, err := command.Output()
	if err != nil {
		t.Fatalf("%s %v: %v\n%s%s", name, args, err, output, &stderr)
	}
	return strings.TrimSpace(string(output))
}

func writeFile(t *testing.T, path string, content []byte) {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, content, 0o644); err != nil {
		t.Fatal(err)
	}
}

func readFile(t *testing.T, path string) []byte {
	t.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return content
}

// publishCheckout copies the checkout to a new git repository, and tags the root module and contrib/prometheus with version.
func publishCheckout(t *testing.T, root, version string) (repository string) {
	repository = t.TempDir()
	for path := range strings.SplitSeq(runCommand(t, root, nil, "git", "ls-files"), "\n") {
		writeFile(t, filepath.Join(repository, path), readFile(t, filepath.Join(root, path)))
	}
	for _, line := range []string{
		"init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test", "tag " + version, "tag contrib/prometheus/" + version,
	} {
		runCommand(t, repository, []string{"GIT_CONFIG_GLOBAL=" + os.DevNull}, "git", strings.Fields(line)...)
	}
	return repository
}

func TestItInstallsOutsideTheCheckout(t *testing.T) {
	root, _ := filepath.Abs("../..")
	// Outside the checkout the replace directive has no effect, so this is the version that must exist.
	version := runCommand(t, filepath.Join(root, "contrib/prometheus"), []string{"GOWORK=off"}, "go", "list", "-m", "-f", "{{.Version}}", modulePath)
	repository, directory, server := publishCheckout(t, root, version), t.TempDir(), testredis.Start(t)
	runCommand(t, root, []string{"GOWORK=off"}, "go", "mod", "download")
	// Dependencies come from the module cache where they can, and the test's own tags stay out of it.
	env := []string{
		"GOPROXY=file://" + runCommand(t, root, nil, "go", "env", "GOMODCACHE") + "/cache/download," + runCommand(t, root, nil, "go", "env", "GOPROXY"),
		"GOMODCACHE=" + t.TempDir(), "GOFLAGS=-modcacherw -mod=mod " + os.Getenv("GOFLAGS"), "GOSUMDB=off", "GOWORK=off",
		"GONOPROXY=" + modulePath, "GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_COUNT=1",
		"GIT_CONFIG_KEY_0=url.file://" + repository + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + modulePath,
		"GOBIN=" + directory, "REDIS_URL=",
	}

	runCommand(t, directory, env, "go", "install", modulePath+"/cmd/scriptctl@"+version)
	if output := runCommand(t, directory, env, filepath.Join(directory, "scriptctl"), "demo", "limits"); !strings.Contains(output, "sliding_counter") {
		t.Errorf("the demo printed %q", output)
	}

	_, program, _ := strings.Cut(string(readFile(t, filepath.Join(root, "README.md"))), "```go\n")
	program, _, _ = strings.Cut(program, "```")
	if !strings.Contains(program, "localhost:6379") {
		t.Fatal("the README's program no longer names the address that this test replaces")
	}
	writeFile(t, filepath.Join(directory, "main.go"), []byte(strings.ReplaceAll(program, "localhost:6379", server.Addr)))
	writeFile(t, filepath.Join(directory, "metrics/main.go"), readFile(t, "testdata/metrics/main.go"))
	writeFile(t, filepath.Join(directory, "go.mod"), []byte("module newcomer\n\nrequire "+modulePath+"/contrib/prometheus "+version+"\n"))
	if output := runCommand(t, directory, env, "go", "run", "."); !strings.HasPrefix(output, "true 1 ") || !strings.Contains(output, "\nfalse 0 ") {
		t.Errorf("the README's program printed %q", output)
	}
	const expectedMetric = `sluice_decision_seconds_count{family="limit",name="page",outcome="allowed"} 1`
	if output := runCommand(t, directory, env, "go", "run", "./metrics", server.Addr); !strings.Contains(output, expectedMetric) {
		t.Errorf("the program with contrib/prometheus printed %q", output)
	}

	dependencies := runCommand(t, directory, env, "go", "list", "-deps",
		modulePath+"/ratelimit", modulePath+"/lock", modulePath+"/dedupe", modulePath+"/waitroom")
	for _, forbidden := range []string{"miniredis", "gopher-lua", "cobra", "grpc", "prometheus", "yaml"} {
		if strings.Contains(dependencies, forbidden) {
			t.Errorf("the library links %s", forbidden)
		}
	}
}
