package interop

import (
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"maps"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/testredis"
)

var codeBlockPattern = regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```$")

// readCodeBlocks returns the manual's code blocks of one language, by page.
func readCodeBlocks(t *testing.T, language string) map[string][]string {
	pages, _ := filepath.Glob("../../docs/*.md")
	blocks := map[string][]string{}
	for _, page := range append(pages, "../../README.md") {
		for _, match := range codeBlockPattern.FindAllStringSubmatch(string(readFile(t, page)), -1) {
			if match[1] == language {
				blocks[filepath.Base(page)] = append(blocks[filepath.Base(page)], match[2])
			}
		}
	}
	if len(blocks) == 0 {
		t.Fatalf("the manual has no %s block", language)
	}
	return blocks
}

// Type-checking in this process finds what the compiler would, without the seconds that each package would take it.
func TestGoSnippetsCompile(t *testing.T) {
	t.Parallel()
	fileSet, files, imports := token.NewFileSet(), []*ast.File{}, map[string]bool{}
	for page, blocks := range readCodeBlocks(t, "go") {
		for index, block := range blocks {
			file, err := parser.ParseFile(fileSet, fmt.Sprintf("%s, Go block %d", page, index+1), block, 0)
			if err != nil {
				t.Errorf("a Go block must be a whole file: %v", err)
				continue
			}
			files = append(files, file)
			for _, spec := range file.Imports {
				path, _ := strconv.Unquote(spec.Path.Value)
				imports[path] = true
			}
		}
	}
	arguments := append([]string{"list", "-export", "-f", "{{.ImportPath}}={{.Export}}"}, slices.Collect(maps.Keys(imports))...)
	exportFiles := map[string]string{}
	for line := range strings.Lines(runCommand(t, "../..", nil, "go", arguments...)) {
		path, exportFile, _ := strings.Cut(strings.TrimSpace(line), "=")
		exportFiles[path] = exportFile
	}
	config := types.Config{
		Importer: importer.ForCompiler(fileSet, "gc", func(path string) (io.ReadCloser, error) { return os.Open(exportFiles[path]) }),
		Error:    func(err error) { t.Error(err) },
	}
	for _, file := range files {
		_, _ = config.Check(file.Name.Name, fileSet, []*ast.File{file}, nil) // config.Error has reported every error
	}
}

// The blocks of a page run in order, on a server of their own, in a directory that has the scripts under lua/.
func TestShellSnippetsRun(t *testing.T) {
	t.Parallel()
	binDirectory := t.TempDir()
	runCommand(t, "../..", nil, "go", "build", "-o", binDirectory, "./cmd/scriptctl")
	redisCLI, err := exec.LookPath("redis-cli")
	if err != nil {
		t.Fatal(err)
	}
	for page, blocks := range readCodeBlocks(t, "sh") {
		t.Run(page, func(t *testing.T) {
			t.Parallel()
			server, directory := testredis.Start(t), t.TempDir()
			host, port, _ := net.SplitHostPort(server.Addr)
			env := []string{"PATH=" + binDirectory + ":" + os.Getenv("PATH"), "REDIS_URL=redis://" + server.Addr, "PASSWORD=example"}
			script := fmt.Sprintf("redis-cli() { %q -e -h %s -p %s \"$@\"; }\nscriptctl export lua\n", redisCLI, host, port)
			runCommand(t, directory, env, "bash", "-euo", "pipefail", "-c", script+strings.Join(blocks, ""))
		})
	}
}
