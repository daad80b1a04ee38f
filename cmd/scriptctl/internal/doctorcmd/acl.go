package doctorcmd

import (
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/lua"
	"github.com/sluice/sluice/sha"
)

// clientRules are the ACL rules for what the Go library and go-redis send themselves, and for optionalCommands.
var clientRules = []string{
	"+evalsha", "+script|load", "+script|exists", "+ping", "+wait", "+select", "+client|setname",
	// The category grants sharded pub/sub without naming its commands, which Redis 6.2 would reject as unknown.
	"+@pubsub", "-psubscribe", "-punsubscribe", "-pubsub",
	"+cluster|shards", "+cluster|slots", "+cluster|nodes", "+cluster|keyslot", "+asking", "+readonly",
}

// optionalCommands are called by scripts only on a cluster, and have a fallback.
var optionalCommands = []string{"cluster", "spublish"}

// callerPattern matches redis.call and redis.pcall, their aliases in the scripts, and the wrapper read_key.
const callerPattern = `(?:redis[._]p?call|pcall_redis|run_command|read_key)`

var scriptCallPattern = regexp.MustCompile(callerPattern + `\((?:room,)?\s*"(\w+)"`)

// listScriptCommands reads the commands that the scripts call from their text, so the list cannot go stale. It omits
// optionalCommands.
var listScriptCommands = sync.OnceValue(func() (commands []string) {
	for _, script := range sha.Read().Scripts {
		source, _ := lua.Source(script.Name) // the name is from the manifest
		for _, call := range scriptCallPattern.FindAllStringSubmatch(source, -1) {
			// The scripts use CLUSTER only under an exact-key ACL, and "+cluster" would allow its admin subcommands too.
			if call[1] != "CLUSTER" {
				commands = append(commands, strings.ToLower(call[1]))
			}
		}
	}
	slices.Sort(commands)
	return slices.DeleteFunc(slices.Compact(commands), func(command string) bool { return slices.Contains(optionalCommands, command) })
})

// buildLeastACL returns the rules of a user that can use every family under the prefix, and nothing else.
func (a *app) buildLeastACL() []string {
	// An ACL's pattern cannot hold white space.
	pattern := regexp.MustCompile(`\s`).ReplaceAllString(cli.EscapeGlob(a.GetKeyRoot()), "?") + "*"
	rules := []string{"resetkeys", "~" + pattern, "resetchannels", "&" + pattern, "-@all"}
	rules = append(rules, clientRules...)
	for _, command := range listScriptCommands() {
		rules = append(rules, "+"+command)
	}
	return rules
}
