package main

import (
	"context"
	"crypto/pbkdf2"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"net/http"
	"net/url"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/waitroom"
)

const (
	sessionCookie   = "ticketshop_session"
	sessionLifetime = time.Hour
	maxNameLength   = 64
)

type accountKey struct{}

type loginPage struct {
	Error, Name string
	// Next is the page to open after signing in.
	Next string
}

// readLoginForm returns the submitted form. Next is always a page of this site.
func readLoginForm(r *http.Request, message string) loginPage {
	page := loginPage{Error: message, Name: r.PostFormValue("name"), Next: "/"}
	if next, err := url.Parse(r.PostFormValue("next")); err == nil && next.Host == "" && strings.HasPrefix(next.Path, "/") {
		page.Next = "/" + strings.TrimLeft(next.RequestURI(), "/")
	}
	return page
}

// getAccount returns the account that requireSignIn found.
func getAccount(r *http.Request) string {
	name, _ := r.Context().Value(accountKey{}).(string)
	return name
}

// requireSignIn shows the sign-in form to anyone without a session.
func (s *shop) requireSignIn(next http.Handler) http.Handler {
	return handler(func(w http.ResponseWriter, r *http.Request) error {
		name, err := "", error(redis.Nil)
		if cookies := r.CookiesNamed(sessionCookie); len(cookies) > 0 {
			name, err = s.store.Get(r.Context(), sessionKeyPrefix+cookies[0].Value).Result()
		}
		switch {
		case errors.Is(err, redis.Nil) && r.Method == http.MethodPost:
			renderPage(w, http.StatusForbidden, "login", loginPage{Error: "Sign in first.", Next: "/"})
		case errors.Is(err, redis.Nil):
			renderPage(w, http.StatusOK, "login", loginPage{Next: r.URL.RequestURI()})
		case err != nil:
			return err
		default:
			next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), accountKey{}, name)))
		}
		return nil
	})
}

func (s *shop) signIn(w http.ResponseWriter, r *http.Request) error {
	name, password := strings.ToLower(strings.TrimSpace(r.PostFormValue("name"))), r.PostFormValue("password")
	if name == "" || utf8.RuneCountInString(name) > maxNameLength || password == "" {
		renderPage(w, http.StatusBadRequest, "login", readLoginForm(r, "Give a name of up to 64 characters, and a password."))
		return nil
	}
	if matches, err := s.checkPassword(r.Context(), name, password); err != nil {
		return err
	} else if !matches {
		renderPage(w, http.StatusForbidden, "login", readLoginForm(r, "That name has another password."))
		return nil
	}
	token := rand.Text()
	if err := s.store.Set(r.Context(), sessionKeyPrefix+token, name, sessionLifetime).Err(); err != nil {
		return err
	}
	http.SetCookie(w, &http.Cookie{Name: sessionCookie, Value: token, Path: "/", HttpOnly: true, SameSite: http.SameSiteLaxMode})
	http.Redirect(w, r, readLoginForm(r, "").Next, http.StatusSeeOther)
	return nil
}

// leaveShop signs the visitor out, for the sake of the browser's next user, and frees their slot in the room.
func (s *shop) leaveShop(w http.ResponseWriter, r *http.Request) error {
	http.SetCookie(w, &http.Cookie{Name: sessionCookie, Path: "/", MaxAge: -1})
	err := waitroom.Leave(w, r)
	for _, cookie := range r.CookiesNamed(sessionCookie) {
		err = errors.Join(err, s.store.Del(r.Context(), sessionKeyPrefix+cookie.Value).Err())
	}
	if err == nil {
		http.Redirect(w, r, "/goodbye", http.StatusSeeOther)
	}
	return err
}

// checkPassword opens an account for a name that is new.
func (s *shop) checkPassword(ctx context.Context, name, password string) (matches bool, err error) {
	salt, err := setIfAbsent(ctx, s.store, accountsKey, "salt:"+name, []byte(rand.Text()))
	if err != nil {
		return false, err
	}
	given, err := pbkdf2.Key(sha256.New, password, salt, s.passwordRounds, sha256.Size)
	if err != nil {
		return false, err
	}
	stored, err := setIfAbsent(ctx, s.store, accountsKey, "password:"+name, given)
	return subtle.ConstantTimeCompare(given, stored) == 1, err
}

// setIfAbsent sets a field of a hash unless it exists, and returns the field's value.
func setIfAbsent(ctx context.Context, store redis.UniversalClient, key, field string, value []byte) ([]byte, error) {
	if err := store.HSetNX(ctx, key, field, value).Err(); err != nil {
		return nil, err
	}
	return store.HGet(ctx, key, field).Bytes()
}
