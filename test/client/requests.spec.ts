import { idempotentFetchTests } from './suite/idempotent-fetch.js';
import { recipeTests } from './suite/recipes.js';

describe('idempotentFetch()', idempotentFetchTests);
describe('recipes', recipeTests);
