// Luagen turns the sources in lua/src into the runnable scripts, the function library, the manifest,
// the names of reply fields and the script reference. Its one argument is the root of the repository.
package main

import (
	"crypto/sha1"
	"encoding/json"
	"fmt"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"strings"

	"github.com/sluice/sluice/sha"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: luagen ROOT")
	}
	root := os.Args[1]
	files, err := generateFiles(os.DirFS(filepath.Join(root, "lua", "src")))
	if err != nil {
		log.Fatal(err)
	}
	for path, text := range files {
		if err := os.WriteFile(filepath.Join(root, path), []byte(text), 0o644); err != nil {
			log.Fatal(err)
		}
	}
}

// generateFiles returns the text of every generated file, by its path from the root.
func generateFiles(sources fs.FS) (map[string]string, error) {
	paths, err := fs.Glob(sources, "*.lua")
	if err != nil {
		return nil, err
	}
	files := map[string]string{}
	manifest := sha.Manifest{Version: sha.Version, KeyVectors: keyVectors(), CalendarVectors: buildCalendarVectors()}
	var programs []*program
	for _, path := range paths {
		program, text, err := buildScript(sources, strings.TrimSuffix(path, ".lua"))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		program.script.SHA1 = computeDigest(text)
		files["lua/"+path] = text
		programs = append(programs, program)
		manifest.Scripts = append(manifest.Scripts, program.script)
	}
	files["lua/library/sluice.lua"], manifest.LibraryDigest = renderLibrary(programs)
	if files["internal/field/field.go"], err = renderFields(programs); err != nil {
		return nil, err
	}
	files["docs/scripts.md"] = renderReference(manifest.Scripts)
	encoded, err := json.MarshalIndent(manifest, "", "  ")
	files["sha/manifest.json"] = string(encoded) + "\n"
	return files, err
}

func buildScript(sources fs.FS, name string) (*program, string, error) {
	p, err := loadProgram(sources, name)
	if err != nil {
		return nil, "", err
	}
	text, err := p.renderScript()
	return p, text, err
}

func computeDigest(text string) string { return fmt.Sprintf("%x", sha1.Sum([]byte(text))) }
