export const imports = [];
export const Protected = () => () => {};
