// Package specs runs the Lua files beside it. Each runs with the scripts in gopher-lua, on a real server
// through EVALSHA, and through FCALL where the server has it.
package specs

import (
	"errors"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/redis/go-redis/v9"
	gopher "github.com/yuin/gopher-lua"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/lua"
	"github.com/sluice/sluice/sluicetest"
)

// A target is a server and a way to call scripts on it.
type target struct {
	rdb *redis.Client
	// buildCommandPrefix returns the arguments that precede the number of keys.
	buildCommandPrefix func(t *testing.T, script string) []any
	isRealServer       bool
}

func TestSpecs(t *testing.T) {
	paths, err := filepath.Glob("*_spec.lua")
	if err != nil || len(paths) == 0 {
		t.Fatalf("no specs: %v", err)
	}
	for _, path := range paths {
		t.Run(path, func(t *testing.T) {
			t.Parallel()
			t.Run("gopher-lua", func(t *testing.T) { runSpec(t, path, newEvalshaTarget(sluicetest.New(t).Redis, false)) })
			server := testredis.Start(t)
			t.Run("evalsha", func(t *testing.T) { runSpec(t, path, newEvalshaTarget(server.Admin, true)) })
			if server.Has("fcall") {
				t.Run("fcall", func(t *testing.T) { runSpec(t, path, newFcallTarget(t, server.Admin)) })
			}
		})
	}
}

func newEvalshaTarget(rdb *redis.Client, isReal bool) target {
	digests := map[string]string{}
	return target{rdb, func(t *testing.T, script string) []any {
		if digests[script] == "" {
			source, err := lua.Source(script)
			if err == nil {
				digests[script], err = rdb.ScriptLoad(t.Context(), source).Result()
			}
			if err != nil {
				t.Fatal(err)
			}
		}
		return []any{"evalsha", digests[script]}
	}, isReal}
}

func newFcallTarget(t *testing.T, rdb *redis.Client) target {
	if err := rdb.FunctionLoad(t.Context(), lua.Library).Err(); err != nil {
		t.Fatal(err)
	}
	return target{rdb, func(_ *testing.T, script string) []any { return []any{"fcall", "sluice_" + script} }, true}
}

// runSpec gives a spec the globals that support.lua describes, and runs each of its tests on an empty server.
func runSpec(t *testing.T, path string, specTarget target) {
	vm := gopher.NewState()
	defer vm.Close()
	sendCommand := func(arguments []any, from int) int {
		for i := from; i <= vm.GetTop(); i++ {
			arguments = append(arguments, formatArgument(vm.Get(i)))
		}
		reply, err := specTarget.rdb.Do(t.Context(), arguments...).Result()
		if err != nil && !errors.Is(err, redis.Nil) {
			reply = err.Error()
		}
		vm.Push(convertReply(vm, reply))
		return 1
	}
	var names []string
	var bodies []*gopher.LFunction
	vm.SetFuncs(vm.G.Global, map[string]gopher.LGFunction{
		"command": func(*gopher.LState) int { return sendCommand(nil, 1) },
		"script":  func(*gopher.LState) int { return sendCommand(specTarget.buildCommandPrefix(t, vm.CheckString(1)), 2) },
		"test": func(*gopher.LState) int {
			names, bodies = append(names, vm.CheckString(1)), append(bodies, vm.CheckFunction(2))
			return 0
		},
	})
	vm.SetGlobal("REAL_SERVER", gopher.LBool(specTarget.isRealServer))
	if err := vm.DoFile(path); err != nil || len(names) == 0 {
		t.Fatalf("%s defines %d tests: %v", path, len(names), err)
	}
	for i, name := range names {
		t.Run(name, func(t *testing.T) {
			if err := specTarget.rdb.FlushAll(t.Context()).Err(); err != nil {
				t.Fatal(err)
			}
			if err := vm.CallByParam(gopher.P{Fn: bodies[i], Protect: true}); err != nil {
				t.Error(err)
			}
		})
	}
}

func formatArgument(value gopher.LValue) string {
	if number, ok := value.(gopher.LNumber); ok {
		return strconv.FormatFloat(float64(number), 'f', -1, 64)
	}
	return value.String()
}

func convertReply(vm *gopher.LState, reply any) gopher.LValue {
	switch reply := reply.(type) {
	case int64:
		return gopher.LNumber(reply)
	case float64:
		return gopher.LNumber(reply)
	case string:
		return gopher.LString(reply)
	case []any:
		list := vm.NewTable()
		for _, element := range reply {
			list.Append(convertReply(vm, element))
		}
		return list
	}
	return gopher.LFalse
}
