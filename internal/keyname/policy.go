package keyname

import "strings"

// BuildBanKey returns the key of the ban that guards a limiter's key. The two share a cluster slot.
func BuildBanKey(prefix, limitKey string) string {
	if strings.Contains(limitKey, "{") {
		return EscapeSubject(prefix) + ":ban:" + limitKey
	}
	return EscapeSubject(prefix) + ":ban:{" + limitKey + "}"
}

// ParseBanKey is the inverse of BuildBanKey.
func ParseBanKey(prefix, key string) (limitKey string, isValid bool) {
	limitKey = strings.Trim(strings.TrimPrefix(key, EscapeSubject(prefix)+":ban:"), "{}")
	return limitKey, BuildBanKey(prefix, limitKey) == key
}

// BuildPolicyKey returns the key of the stored policy of the limiter name.
func BuildPolicyKey(prefix, name string) string { return BuildKeyPrefix(prefix, "policy", "", name) }

// ParsePolicyKey is the inverse of BuildPolicyKey.
func ParsePolicyKey(prefix, key string) (name string, isValid bool) {
	name = unescapePart(strings.TrimPrefix(key, BuildPolicyKey(prefix, "")))
	return name, name != "" && BuildPolicyKey(prefix, name) == key
}
