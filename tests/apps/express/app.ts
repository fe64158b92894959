// Express with its usual Redis store. Arguments: the port, Redis's URL, and a file of secrets.

import { readFileSync } from "node:fs";
import { RedisStore } from "connect-redis";
import express from "express";
import session from "express-session";
import { createClient } from "redis";

declare module "express-session" {
  interface SessionData {
    user: string;
  }
}

const [port, url, secrets] = process.argv.slice(2);
const store = new RedisStore({ client: await createClient({ url }).connect() });
const secret = readFileSync(secrets, "utf8").trim().split("\n");
const app = express();
app.use(session({ store, secret, resave: false, saveUninitialized: true }));

app.get("/login", (request, response) => {
  request.session.regenerate(() => {
    request.session.user = String(request.query.user);
    if (request.query.seconds) request.session.cookie.maxAge = Number(request.query.seconds) * 1000;
    response.send("ok");
  });
});

app.get("/logout", (request, response) => {
  request.session.destroy(() => response.send("ok"));
});

app.use((request, response) => {
  response.send(`user=${request.session.user ?? ""} header=${request.get("x-sidegate-user") ?? ""}`);
});

app.listen(Number(port), "127.0.0.1");
