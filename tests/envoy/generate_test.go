package envoy_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"

	descriptorpb "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rlspb "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	typepb "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// A generator avoids the deliberate differences in docs/replace-envoy-ratelimit.md: underscores in keys and values,
// a check of a limit of 0, and one descriptor under two units.
type generator struct {
	*rand.Rand
	// isAtomic is set for modes in which a refused request costs the other limits nothing. There the peer also
	// treats a shadow limit as refusing, and compares a repeated descriptor with its count before the request.
	isAtomic bool
	// omitsDescriptorHits leaves out hits_addend per descriptor, which Sluice's default mode always charges.
	omitsDescriptorHits bool
}

var (
	keys          = []string{"a", "b", "c"}
	configValues  = []string{"", "", "x", "xy", "y", "x*", "xy*", "*"}
	requestValues = []string{"x", "xy", "xyz", "y", "z", "", "x*", "é {%}:,=\\", strings.Repeat("x", 600)}
	// Every window of these ends at midnight UTC, so a run that avoids midnight stays within one window.
	units      = []string{"day", "DAY", "Week", "month", "year"}
	limitNames = []string{"first", "second", "third"}
)

func pickOne[T any](g *generator, choices []T) T { return choices[g.IntN(len(choices))] }

func (g *generator) isChosen(percent int) bool { return g.IntN(100) < percent }

// generateConfig returns JSON, which is valid YAML.
func (g *generator) generateConfig(domain string) string {
	text, _ := json.Marshal(map[string]any{"domain": domain, "descriptors": g.generateDescriptors(3)})
	return string(text)
}

func (g *generator) generateDescriptors(depth int) (descriptors []map[string]any) {
	isDefined := map[string]bool{}
	for range 3 + g.IntN(6) {
		key, value := pickOne(g, keys), pickOne(g, configValues)
		if isDefined[key+"="+value] {
			continue
		}
		isDefined[key+"="+value] = true
		descriptor := map[string]any{"key": key, "value": value, "detailed_metric": g.isChosen(10), "shadow_mode": !g.isAtomic && g.isChosen(15)}
		if g.isChosen(85) {
			descriptor["rate_limit"] = g.generateLimit()
		}
		if depth > 1 && g.isChosen(50) {
			descriptor["descriptors"] = g.generateDescriptors(depth - 1)
		}
		descriptors = append(descriptors, descriptor)
	}
	return descriptors
}

func (g *generator) generateLimit() map[string]any {
	limit := map[string]any{"unit": pickOne(g, units), "requests_per_unit": 1 + g.IntN(12)}
	if g.isChosen(10) {
		limit = map[string]any{"unlimited": true}
	} else if g.omitsDescriptorHits && g.isChosen(10) {
		limit["requests_per_unit"] = 0
	}
	order := g.Perm(len(limitNames))
	if g.isChosen(40) {
		limit["name"] = limitNames[order[0]]
	}
	if g.isChosen(20) {
		limit["replaces"] = []map[string]string{{"name": limitNames[order[1]]}}
	}
	return limit
}

func (g *generator) generateRequest(domain string) *rlspb.RateLimitRequest {
	request := &rlspb.RateLimitRequest{Domain: domain, HitsAddend: pickOne(g, []uint32{0, 0, 0, 1, 2, 3})}
	isIncluded := map[string]bool{}
	for range pickOne(g, []int{1, 1, 2, 3, 4, 5, 2, 3, 45}) {
		descriptor := g.generateDescriptor()
		if identity := fmt.Sprint(descriptor.Entries); !g.isAtomic || !isIncluded[identity] {
			isIncluded[identity], request.Descriptors = true, append(request.Descriptors, descriptor)
		}
	}
	return request
}

func (g *generator) generateDescriptor() *descriptorpb.RateLimitDescriptor {
	descriptor := &descriptorpb.RateLimitDescriptor{}
	for range pickOne(g, []int{1, 1, 1, 2, 2, 3, 4}) {
		descriptor.Entries = append(descriptor.Entries, &descriptorpb.RateLimitDescriptor_Entry{Key: pickOne(g, keys), Value: pickOne(g, requestValues)})
	}
	if g.isChosen(8) {
		descriptor.Entries = descriptor.Entries[:1]
		descriptor.Entries[0].Key = "override"
		descriptor.Limit = &descriptorpb.RateLimitDescriptor_RateLimitOverride{RequestsPerUnit: 1 + g.Uint32N(8), Unit: typepb.RateLimitUnit_DAY}
	}
	if !g.omitsDescriptorHits && g.isChosen(25) {
		descriptor.HitsAddend = wrapperspb.UInt64(pickOne(g, []uint64{0, 0, 0, 1, 2, 20}))
	}
	return descriptor
}
