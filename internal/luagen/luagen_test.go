package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"
)

func TestGeneratedFilesAreFresh(t *testing.T) {
	files, err := generateFiles(os.DirFS("../../lua/src"))
	if err != nil {
		t.Fatal(err)
	}
	for path, expected := range files {
		if actual, err := os.ReadFile("../../" + path); err != nil || string(actual) != expected {
			t.Errorf("%s is stale: run go generate ./...", path)
		}
	}
	scripts, _ := filepath.Glob("../../lua/*.lua")
	for _, path := range scripts {
		if _, ok := files["lua/"+filepath.Base(path)]; !ok {
			t.Errorf("%s has no source", path)
		}
	}
}

const (
	headerStart = "--[[\nSummary.\n\nText.\n@example k , GO\n@cost None.\n@items 1\n@key k: A key.\n@reply r\n@field f: A field.\n"
	validHeader = headerStart + "@op GO -> r (): Goes.\n]]\n"
	mathModule  = `-- Arithmetic.

local FACTOR = 2

--- Doubles a number.
---@param number integer
local function double(number)
  return number * FACTOR
end

local function halve(number)
  return number / FACTOR
end

local function negate(number)
  return -number
end

return { double = double, halve = halve, negate = negate }
`
)

func generateFromSource(source string) (map[string]string, error) {
	sources := fstest.MapFS{
		"script.lua":   {Data: []byte(source)},
		"lib/math.lua": {Data: []byte(mathModule)},
		"lib/loop.lua": {Data: []byte("local loop = require(\"lib.loop\").loop\nreturn { loop = loop }\n")},
		"lib/odd.lua":  {Data: []byte("local odd = 1\nreturn odd\n")},
	}
	for _, path := range []string{"lib/arguments.lua", "lib/errors.lua"} {
		text, err := os.ReadFile("../../lua/src/" + path)
		if err != nil {
			return nil, err
		}
		sources[path] = &fstest.MapFile{Data: text}
	}
	return generateFiles(sources)
}

func TestImportsAreInlinedWhereTheyStand(t *testing.T) {
	files, err := generateFromSource(validHeader + `local double = require("lib.math").double
if ARGV[1] then
  local halve = require("lib.math").halve
  local double = require("lib.math").double
  return double(halve(1))
end
return double(1)`)
	if err != nil {
		t.Fatal(err)
	}
	const expected = `local FACTOR = 2

-- Doubles a number.
local function double(number)
  return number * FACTOR
end

if ARGV[1] then
  local function halve(number)
    return number / FACTOR
  end

  return double(halve(1))
end
return double(1)
`
	if _, actual, _ := strings.Cut(files["lua/script.lua"], "]=]\n\n"); actual != expected {
		t.Errorf("got:\n%s\nexpected:\n%s", actual, expected)
	}
}

func TestInvalidSourcesAreRefused(t *testing.T) {
	for expected, source := range map[string]string{
		"unknown tag":                  headerStart + "@colour red\n]]\nreturn 1",
		"no @arg or @define":           headerStart + "@op GO [FAST] -> r (): Goes.\n]]\nreturn 1",
		"no @reply":                    headerStart + "@op GO -> other (): Goes.\n]]\nreturn 1",
		"a header needs":               "return 1",
		"an import must have the form": validHeader + "local twice = require(\"lib.math\").double\nreturn 1",
		"does not export FACTOR":       validHeader + "local FACTOR = require(\"lib.math\").FACTOR\nreturn 1",
		"another local variable":       validHeader + "local FACTOR = 3\nlocal double = require(\"lib.math\").double\nreturn 1",
		"lib.loop requires itself":     validHeader + "local loop = require(\"lib.loop\").loop\nreturn 1",
		"lib.odd must end with":        validHeader + "local odd = require(\"lib.odd\").odd\nreturn 1",
	} {
		if _, err := generateFromSource(source); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("expected an error with %q, got %v", expected, err)
		}
	}
}
