# Builds libthreadbox into $(OUT), and installs it under $(PREFIX).
PREFIX ?= /usr/local
TARGET := $(or $(CARGO_TARGET_DIR),../../target)
OUT ?= $(TARGET)/c

all:
	cargo build --quiet --locked --release --package threadbox-c
	install -D $(TARGET)/release/libthreadbox_c.so $(OUT)/libthreadbox.so
	install -D -m 644 $(TARGET)/release/libthreadbox_c.a $(OUT)/libthreadbox.a

install: all
	install -D -t $(DESTDIR)$(PREFIX)/lib $(OUT)/libthreadbox.so $(OUT)/libthreadbox.a
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/include include/threadbox.h

.PHONY: all install
