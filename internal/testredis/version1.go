package testredis

import (
	"compress/gzip"
	"embed"
	"io"
)

// These are the scripts of release 0.1.0, byte for byte. They define format version 1, so they never change.
//
//go:embed testdata/version1
var version1Scripts embed.FS

// ReadVersion1Script returns the source of a script, such as "token_bucket", that stores format version 1.
func ReadVersion1Script(t T, name string) string {
	t.Helper()
	file, err := version1Scripts.Open("testdata/version1/" + name + ".lua.gz")
	if err != nil {
		t.Fatalf("no script %q in format version 1: %v", name, err)
	}
	reader, err := gzip.NewReader(file)
	var source []byte
	if err == nil {
		source, err = io.ReadAll(reader)
	}
	if err != nil {
		t.Fatalf("reading the script %q: %v", name, err)
	}
	return string(source)
}
