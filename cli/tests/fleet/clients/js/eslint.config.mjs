import js from "@eslint/js";

const globals = { fetch: "readonly", TextDecoder: "readonly", TextEncoder: "readonly" };

export default [js.configs.recommended, { languageOptions: { globals } }];
