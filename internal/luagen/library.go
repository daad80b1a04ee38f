package main

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/sluice/sluice/sha"
)

const libraryStart = `#!lua name=sluice
-- Code generated from lua/src. DO NOT EDIT. Sluice, under the MIT licence.
-- The function sluice_<script> is <script>.lua, whose header describes it. sluice_<script>_<operation> is one of its
-- operations, with the flags that suit it.

-- Lua's standard library is unavailable while a function library loads, so a module runs when it is first required.
local loaders, modules, scripts = {}, {}, {}

local function require(name)
  local module = modules[name]
  if not module then
    module = loaders[name]()
    modules[name] = module
  end
  return module
end

local function register(name, script, operation, flags)
  redis.register_function({
    function_name = name,
    flags = flags,
    callback = function(keys, argv)
      if operation then
        table.insert(argv, 1, operation)
      end
      return script(keys, argv)
    end,
  })
end
`

const libraryVersion = `
register("sluice_version", function()
  return { %q, %q }
end, nil, { "no-writes", "allow-stale" })
`

var (
	annotationLinePattern = regexp.MustCompile(`(?m)^ *---@.*\n`)
	lineStartPattern      = regexp.MustCompile(`(?m)^.`)
)

// renderLibrary returns the function library, and a digest of all of it but its version.
func renderLibrary(programs []*program) (text, digest string) {
	var code strings.Builder
	code.WriteString(libraryStart)
	isWritten := map[string]bool{}
	for _, p := range programs {
		name := p.script.Name
		qualify := strings.NewReplacer(`"`+parserModule+`"`, `"`+name+"."+parserModule+`"`).Replace
		formatBody := func(m *module) string {
			return lineStartPattern.ReplaceAllString(annotationLinePattern.ReplaceAllString(qualify(m.body), ""), "  $0")
		}
		for _, m := range p.modules {
			if quoted := qualify(fmt.Sprintf("%q", m.name)); !isWritten[quoted] {
				isWritten[quoted] = true
				fmt.Fprintf(&code, "\nloaders[%s] = function()\n%s\nend\n", quoted, formatBody(m))
			}
		}
		fmt.Fprintf(&code, "\nfunction scripts.%s(KEYS, ARGV)\n%s\nend\n\n", name, formatBody(p.main))
		writeRegistrations(&code, p.script)
	}
	digest = computeDigest(code.String())
	return code.String() + fmt.Sprintf(libraryVersion, sha.Version, digest), digest
}

// writeRegistrations gives each operation a function of its own, because Redis takes flags per function. Over
// maxmemory, it runs only those that have no-writes or allow-oom.
func writeRegistrations(code *strings.Builder, script *sha.Script) {
	scriptFlags := "{}"
	for _, op := range script.Operations {
		flags := "{}"
		if op.ReadOnly {
			flags = `{ "no-writes" }`
		} else if op.Urgent || op.Frees {
			flags = `{ "allow-oom" }`
		}
		if op.Urgent && op.ResendSafe {
			scriptFlags = flags
		}
		fmt.Fprintf(code, "register(%q, scripts.%s, %q, %s)\n", op.Function, script.Name, op.Name, flags)
	}
	fmt.Fprintf(code, "register(\"sluice_%s\", scripts.%[1]s, nil, %s)\n", script.Name, scriptFlags)
}
