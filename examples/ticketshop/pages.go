package main

import (
	_ "embed"
	"html/template"
	"log"
	"net/http"
)

//go:embed pages.html
var pagesText string

var pages = template.Must(template.New("").Parse(pagesText))

// A handler's error is logged, and the visitor gets an apology.
type handler func(http.ResponseWriter, *http.Request) error

func (h handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if err := h(w, r); err != nil {
		log.Printf("%s: %v", r.Pattern, err)
		renderMessage(w, http.StatusInternalServerError, "Something went wrong. Check your seats before you try again.")
	}
}

func renderPage(w http.ResponseWriter, status int, page string, data any) {
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(status)
	if err := pages.ExecuteTemplate(w, page, data); err != nil {
		log.Printf("showing %s: %v", page, err)
	}
}

func renderMessage(w http.ResponseWriter, status int, message string) {
	renderPage(w, status, "message", message)
}
