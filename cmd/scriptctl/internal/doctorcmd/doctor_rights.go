package doctorcmd

import (
	"context"
	"crypto/rand"
	"errors"
	"regexp"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/internal/core"
)

// probeScript calls each command in ARGV and returns its error, or "". Trying is the one test that works on every
// server, and it also finds a command that a provider has disabled.
//
// Every argument is the probe's own key, so no other is touched. That key is kept a string with a short life, on which
// commands for other types fail before they write. Rights are checked after the number of arguments, hence the loop.
const probeScript = `
local key, errors = KEYS[1], {}
for index, command in ipairs(ARGV) do
  redis.call("SET", key, "", "PX", "1000")
  local words = { command }
  repeat
    local reply = redis.pcall(unpack(words))
    errors[index] = type(reply) == "table" and reply.err or ""
    words[#words + 1] = key
  until #words > 6 or not string.find(string.lower(errors[index]), "wrong number of arg")
end
redis.call("SET", key, "", "PX", "1000")
redis.pcall("UNLINK", key)
return errors
`

// Servers word these in several ways, and within a script they have no code of their own.
var (
	deniedPattern   = regexp.MustCompile(`NOPERM|ACL failure|[Nn]o permissions|can't (run|access|publish)`)
	disabledPattern = regexp.MustCompile(`(?i)unknown (redis )?command|not allowed|not supported|unsupported`)
)

// probeRights tries what the library would do on a master.
func (a *app) probeRights(ctx context.Context, node *redis.Client) []finding {
	const grant = "Grant the least ACL, or have the provider enable the command."
	key, commands := a.findProbeKey(ctx, node), listScriptCommands()
	digest, err := node.ScriptLoad(ctx, probeScript).Result()
	var replies []string
	if err == nil {
		replies, err = node.EvalSha(ctx, digest, []string{key}, cli.ToArguments(commands)...).StringSlice()
	}
	if err != nil {
		f := finding{Check: "writes", Status: statusProblem, Detail: "a script cannot write under the prefix: " + err.Error()}
		switch {
		case core.GetErrorCode(err) == "OOM":
			f.Detail, f.Fix = "the node is over maxmemory", "Raise maxmemory or free memory. Until then only clean-up works."
		case core.GetErrorCode(err) == "READONLY":
			f.Detail, f.Fix = "the node is a read-only replica", "Use the master's address, or a Sentinel URL."
		case deniedPattern.MatchString(err.Error()) || disabledPattern.MatchString(err.Error()):
			f.Check, f.Fix = checkRights, grant
		}
		return []finding{f}
	}

	rights := finding{Check: checkRights, Status: statusOK, Detail: "all that the library needs"}
	clock := finding{Check: "time", Status: statusOK, Detail: "scripts may call TIME"}
	var missingCommands []string
	recordDenial := func(command, errorMessage string) {
		if deniedPattern.MatchString(errorMessage) || disabledPattern.MatchString(errorMessage) {
			missingCommands = append(missingCommands, command)
		}
	}
	for i, reply := range replies {
		if commands[i] == "time" && reply != "" {
			clock.Status, clock.Detail = statusProblem, "TIME is refused in scripts: "+reply
			clock.Fix = "Allow TIME, which the Go library needs. Callers of the raw scripts can pass NOW instead."
		}
		recordDenial(commands[i], reply)
	}
	recordDenial("ping", formatError(node.Ping(ctx).Err()))
	recordDenial("subscribe", formatError(a.trySubscribing(ctx, node, key)))
	if len(missingCommands) > 0 {
		rights.Status, rights.Detail, rights.Fix = statusProblem, "may not run "+strings.ToUpper(strings.Join(missingCommands, ", ")), grant
	} else if err := node.Do(ctx, "wait", 0, 1).Err(); err != nil {
		rights.Status, rights.Detail, rights.Fix = statusWarning, "may not run WAIT, which only the Replicas options need", grant
	}
	return []finding{rights, clock}
}

// findProbeKey returns a key of the probe's own that lives on the node.
func (a *app) findProbeKey(ctx context.Context, node *redis.Client) (key string) {
	keyPrefix := a.GetKeyRoot() + "doctor:" + rand.Text()[:8]
	nodes, isCluster := a.Redis.(*redis.ClusterClient)
	for attempt := range 1 << 18 { // enough to hit a node that has one slot
		if key = keyPrefix + strconv.Itoa(attempt); !isCluster {
			break
		}
		if owner, err := nodes.MasterForKey(ctx, key); err != nil || owner == node {
			break
		}
	}
	return key
}

// trySubscribing waits for the confirmation, since go-redis reports nothing else.
func (a *app) trySubscribing(ctx context.Context, node *redis.Client, channel string) error {
	subscription := node.Subscribe(ctx, channel)
	_, err := subscription.ReceiveTimeout(ctx, a.ConnectTimeout)
	return errors.Join(err, subscription.Close())
}

func formatError(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}
