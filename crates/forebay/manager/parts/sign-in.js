// Signing in again over the screen that is open, so that no edit is lost.

import { signIn } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { openDialog } from "./dialog.js";
import { text } from "./fields.js";
import { Form } from "./form.js";
import { prose } from "./widgets.js";

/** All calls that were refused wait for the one dialog. @type {Promise<boolean> | undefined} */
let asking;

async function ask() {
  const form = new Form({});
  let isSignedIn = false;
  await openDialog("Your session has ended", (close) => {
    const submit = async () => {
      form.requireFilled();
      await signIn(form.draft.token.trim());
      isSignedIn = true;
      close();
    };
    return form.render(
      h("p", "muted", prose("Paste what `forebay token` prints. What you typed is still here.")),
      text(form, "token", "Token", { required: true, masked: true }),
      form.outcome,
      h("footer", "row", form.submitButton("Sign in", submit)),
    );
  });
  asking = undefined;
  return isSignedIn;
}

export function signInAgain() {
  asking ??= ask();
  return asking;
}
