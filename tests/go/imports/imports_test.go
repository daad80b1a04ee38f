package imports_test

import (
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

// The root module also holds scriptctl and its service, whose dependencies must not reach a user's program.
func TestLibraryLinksNoServiceDependency(t *testing.T) {
	command := exec.Command("go", "list", "-deps", "./loader", "./ratelimit", "./lock", "./dedupe", "./waitroom", "./observe", "./sha", "./lua")
	command.Dir = "../../.."
	output, err := command.CombinedOutput()
	if err != nil || !strings.Contains(string(output), "github.com/redis/go-redis/v9\n") {
		t.Fatalf("go list: %v\n%s", err, output)
	}
	forbidden := regexp.MustCompile(`(?m)^.*(grpc|protobuf|envoyproxy|prometheus|yaml|spf13|miniredis|gopher-lua|sluice/cmd/|internal/service).*$`)
	if packages := forbidden.FindAllString(string(output), -1); packages != nil {
		t.Errorf("the library links %q", packages)
	}
}
