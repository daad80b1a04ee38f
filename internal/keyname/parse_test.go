package keyname

import "testing"

func TestParseKeyRejectsForeignKeys(t *testing.T) {
	for _, key := range []string{
		"", "sluice", "other:lock:a", "lock:a", "sluice:lock:", "sluice:lock:a:b", "sluice:lock:{a}", "sluice:lock:%41", "sluice:lock:%",
		"sluice:limit:api:tb1", "sluice:limit:{}:api:tb1:ada", "sluice:room:shop:line", "sluice:cache:a:b",
	} {
		if parsed, isValid := ParseKey("sluice", key); isValid {
			t.Errorf("ParseKey(%q) = %+v, expected it to be rejected", key, parsed)
		}
	}
}

func FuzzParseKeyInvertsBuilding(f *testing.F) {
	f.Add("sluice", "", "login", "user:42")
	f.Add("a:{b}", "org:7", "50%:{x}", "{%7B}:\xff ")
	f.Fuzz(func(t *testing.T, prefix, group, name, subject string) {
		if name == "" || subject == "" {
			return
		}
		suffix := ":" + EscapeSubject(subject)
		for key, expected := range map[string]Key{
			BuildKeyPrefix(prefix, "limit", group, name) + ":tb1" + suffix: {"limit", group, name, "tb1", subject},
			BuildKeyPrefix(prefix, "dedupe", "", name) + suffix:            {Family: "dedupe", Name: name, Subject: subject},
			BuildKeyPrefix(prefix, "lock", "", name):                       {Family: "lock", Name: name},
			BuildRoomKeys(prefix, name)[0]:                                 {Family: "room", Name: name, Subject: "settings"},
		} {
			if parsed, isValid := ParseKey(prefix, key); !isValid || parsed != expected {
				t.Errorf("ParseKey(%q, %q) = %+v, %v; expected %+v", prefix, key, parsed, isValid, expected)
			}
		}
	})
}
