package envoy_test

import (
	"io/fs"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/service"
	"github.com/sluice/sluice/internal/testredis"
)

// Every YAML file of the peer's module is a sample. Those that are not rate limit configs must be refused alike.
func TestPeerSamplesLoadOrFailAlike(t *testing.T) {
	checker := buildPeerTool(t, "config_check_cmd")
	moduleDirectory := runGo(t, "list", "-m", "-f", "{{.Dir}}", "github.com/envoyproxy/ratelimit")
	var samples [][]string
	requireNoError(t, fs.WalkDir(os.DirFS(moduleDirectory), ".", func(path string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(path, ".yaml") && !strings.HasPrefix(filepath.Base(path), ".") {
			samples = append(samples, []string{path})
		}
		return err
	}))
	samples = append(samples,
		[]string{"test/config/basic_config.yaml", "test/config/duplicate_domain.yaml"},
		[]string{"test/config/merge_domain_key1.yaml", "test/config/merge_domain_key2.yaml"})
	options := service.Options{Redis: testredis.Start(t).Admin, Logger: slog.New(slog.DiscardHandler)}
	countByValidity := map[bool]int{}
	for _, paths := range samples {
		options.RuntimeDirectory = t.TempDir()
		for _, path := range paths {
			requireNoError(t, os.Symlink(filepath.Join(moduleDirectory, path), filepath.Join(options.RuntimeDirectory, filepath.Base(path))))
		}
		for _, options.Envoy.MergeDomains = range []bool{false, true}[:len(paths)] {
			command := exec.Command(checker, "-config_dir", options.RuntimeDirectory)
			if options.Envoy.MergeDomains {
				command.Args = append(command.Args, "-merge_domain_configs")
			}
			output, peerErr := command.CombinedOutput()
			if err := service.Check(options); (err == nil) != (peerErr == nil) {
				t.Errorf("%v: Sluice returned %v, and the peer printed\n%s", paths, err, output)
			}
			countByValidity[peerErr == nil]++
		}
	}
	t.Logf("%d samples are valid and %d are invalid", countByValidity[true], countByValidity[false])
	if countByValidity[true] < 10 || countByValidity[false] < 10 {
		t.Error("expected at least 10 of each")
	}
}
