import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  { files: ["*.mjs"], languageOptions: { globals: globals.nodeBuiltin } },
  // Part of the dashboard's test runs in the page.
  { files: ["web/**/*.js", "dashboard.test.mjs"], languageOptions: { globals: globals.browser } },
];
