-- One gateway's report and its requests, as one atomic step. policy/limits.py has the same rules for one machine.
-- KEYS[1] holds each living gateway with the end of its lease. The others are accounts, in the order of the reports.
-- exchanges.py describes the batch and the reply. Each key's name has the version of its layout.
local batch = cjson.decode(ARGV[1])
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local function text(number) return string.format('%.17g', number) end

-- A store that lacks the last batch that it answered has been emptied, restored, or replaced by a lagging replica.
-- It keeps saying so until the gateway starts over, because this reply may be lost.
local batches_key = batch.prefix .. ':v2:batches:' .. batch.run
local last_batch = tonumber(redis.call('GET', batches_key)) or 0
if batch.number <= last_batch then return redis.error_reply('ERR the connection broke before the answer') end
local is_behind = last_batch < batch.confirmed
if not is_behind then redis.call('SET', batches_key, text(batch.number), 'EX', batch.keep_s) end

redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', text(now))
local is_new = redis.call('ZADD', KEYS[1], text(now + batch.lease_s), batch.run)
redis.call('EXPIRE', KEYS[1], batch.keep_s)
local living, gateways = {}, redis.call('ZRANGE', KEYS[1], 0, -1)
local active_runs = {'v1'}  -- those whose counters can still rise
for _, run in ipairs(gateways) do
  living[run] = true
  table.insert(active_runs, run)
end

-- Merges a period's counters, each by its maximum, so that a report that is sent twice counts once.
-- Returns their total, and the counters that the gateway may lack.
local function merge_spending(account, period)
  local key = batch.prefix .. ':v2:spent:' .. account .. ':' .. period.label
  local version_1_total = redis.call('HGET', batch.prefix .. ':v1:' .. account .. ':' .. period.label, 'total')
  if version_1_total then
    period.counters.v1 = math.max(period.counters.v1 or 0, tonumber(version_1_total))
  end

  local total = tonumber(redis.call('HGET', key, 'total')) or 0
  for run, usd in pairs(period.counters) do
    local before = tonumber(redis.call('HGET', key, run)) or 0
    if usd > before then
      total = total + (usd - before)
      redis.call('HSET', key, run, text(usd), 'total', text(total))
    end
  end

  local counters = {}
  if period.is_complete then
    local fields = redis.call('HGETALL', key)
    total = 0
    for at = 1, #fields, 2 do
      if fields[at] ~= 'total' then
        table.insert(counters, {fields[at], fields[at + 1]})
        total = total + fields[at + 1]
      end
    end
    if #fields > 0 then redis.call('HSET', key, 'total', text(total)) end
  elseif math.abs(total - period.known_usd) > 1e-10 then
    for _, run in ipairs(active_runs) do
      local usd = redis.call('HGET', key, run)
      if usd then table.insert(counters, {run, usd}) end
    end
  end
  redis.call('EXPIRE', key, batch.keep_s)
  return total, counters
end

local answers = {}
for place, report in ipairs(batch.reports) do
  local key = KEYS[place + 1]
  local held_field = 'held:' .. batch.run
  local stored, flat = {}, redis.call('HGETALL', key)
  for at = 1, #flat, 2 do stored[flat[at]] = flat[at + 1] end

  -- What each gateway holds is stated whole, so a lost message leaks nothing, and a dead gateway's share lapses.
  local in_flight, reserved = report.in_flight, report.reserved_usd
  for field, value in pairs(stored) do
    local gateway = string.match(field, '^held:(.*)')
    if gateway and not living[gateway] then
      redis.call('HDEL', key, field)
    elseif gateway and field ~= held_field then
      local count, usd = string.match(value, '(%S+) (%S+)')
      in_flight, reserved = in_flight + count, reserved + usd
    end
  end

  local totals, periods = {}, {}
  for number, period in ipairs(report.periods) do
    local total, counters = merge_spending(report.account, period)
    totals[number] = math.max(total, period.known_usd)
    periods[number] = {text(total), counters}
  end

  local passed, drawn = math.max(0, now - (tonumber(stored.at) or now)), {}
  for number, bucket in ipairs(report.buckets) do
    local left = math.max(0, (tonumber(stored['drawn' .. number]) or 0) - passed * bucket.rate)
    drawn[number] = bucket.size > 0 and math.max(0, left + bucket.change, bucket.least) or 0
  end

  local verdicts, held, held_usd = {}, report.in_flight, report.reserved_usd
  for number, wanted in ipairs(report.wanted) do
    local limit, wait = '', 0
    local function deny(name, seconds) if limit == '' or seconds > wait then limit, wait = name, seconds end end
    for at, period in ipairs(report.periods) do
      local left = period.budget + wanted[4] - totals[at]
      local headroom = reserved > 1e-9 and wanted[5] or 0
      if period.budget >= 0 and (left <= 0 or wanted[3] > left + 1e-9) then
        deny('spent', period.left_s + 1e9)
      elseif period.budget >= 0 and wanted[3] > 0 and wanted[3] + reserved + headroom > left + 1e-9 then
        deny('budget', 1)
      end
    end
    if wanted[1] > 0 and report.most_in_flight > 0 and in_flight >= report.most_in_flight then deny('in_flight', 1) end
    for at, bucket in ipairs(report.buckets) do
      local over = drawn[at] + math.min(wanted[at], bucket.size) - bucket.size
      if bucket.size > 0 and over > 1e-9 and wanted[at] > 0 then deny(at == 1 and 'requests' or 'tokens', over / bucket.rate) end
    end
    if limit == '' then
      in_flight, held = in_flight + wanted[1], held + wanted[1]
      reserved, held_usd = reserved + wanted[3], held_usd + wanted[3]
      drawn[1], drawn[2] = drawn[1] + wanted[1], drawn[2] + wanted[2]
    end
    verdicts[number] = {limit, text(limit == 'spent' and wait - 1e9 or wait)}
  end

  redis.call('HSET', key, held_field, text(held) .. ' ' .. text(held_usd), 'at', text(now),
    'drawn1', text(drawn[1]), 'drawn2', text(drawn[2]))
  redis.call('EXPIRE', key, batch.keep_s)
  answers[place] = {verdicts, periods, {text(drawn[1]), text(drawn[2])}}
end
return {is_new, is_behind and 1 or 0, #gateways, answers}
